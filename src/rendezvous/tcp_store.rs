//! A client of PyTorch's TCPStore, which torchrun's agent serves on `MASTER_PORT`.
//!
//! A request is a one-byte code and its fields. Counts and lengths are 64-bit, in the host's order.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::lookup::lookup;
use super::store::{MAX_VALUE, Store};
use crate::deadline::Deadline;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
/// The server drops a connection that does not open with this.
const MAGIC: u32 = 0x3C85_F7CE;

pub(super) struct TcpStore {
    host: String,
    port: u16,
    /// Kept between polls. Empty before the first request and after a failed one.
    idle: Mutex<Option<TcpStream>>,
}

impl TcpStore {
    pub(super) fn new(host: String, port: u16) -> Self {
        Self { host, port, idle: Mutex::new(None) }
    }

    fn request<T>(
        &self,
        timeout: Duration,
        exchange: impl FnOnce(&mut Connection) -> io::Result<T>,
    ) -> io::Result<T> {
        let deadline = Deadline::after(timeout);
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let attempt = || {
            let kept = idle().take();
            let stream = kept.map_or_else(|| self.connect(deadline), Ok)?;
            let mut connection = Connection { stream, deadline };
            let answer = exchange(&mut connection)?;
            *idle() = Some(connection.stream);
            Ok(answer)
        };
        attempt().map_err(|error: io::Error| {
            let message = format!("torchrun's store at {} port {}: {error}", self.host, self.port);
            io::Error::new(error.kind(), message)
        })
    }

    fn connect(&self, deadline: Deadline) -> io::Result<TcpStream> {
        let addresses = lookup(&self.host, self.port, deadline)?;
        let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
        for (index, address) in addresses.iter().enumerate() {
            // An address that drops packets must leave time for the others.
            let share = time_left(deadline)? / (addresses.len() - index) as u32;
            connected = TcpStream::connect_timeout(address, share);
            if connected.is_ok() {
                break;
            }
        }
        let mut stream = connected?;
        stream.set_nodelay(true)?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(stream)
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()> {
        self.request(timeout, |connection| {
            connection.send(&[&[SET], &sized(key.as_bytes()), &sized(value)])?;
            // A set has no reply, so only a later answer shows that it arrived.
            connection.has(key).map(drop)
        })
    }

    fn get(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.request(timeout, |connection| {
            if !connection.has(key)? {
                return Ok(None);
            }
            connection.send(&[&[GET], &sized(key.as_bytes())])?;
            let mut length = [0; 8];
            connection.read_exact(&mut length)?;
            let length = u64::from_ne_bytes(length);
            if length > MAX_VALUE {
                return Err(not_a_store());
            }
            let mut value = vec![0; length as usize];
            connection.read_exact(&mut value)?;
            Ok(Some(value))
        })
    }
}

struct Connection {
    stream: TcpStream,
    deadline: Deadline,
}

impl Connection {
    fn send(&mut self, fields: &[&[u8]]) -> io::Result<()> {
        self.stream.set_write_timeout(Some(time_left(self.deadline)?))?;
        self.stream.write_all(&fields.concat())
    }

    fn has(&mut self, key: &str) -> io::Result<bool> {
        self.send(&[&[CHECK], &1u64.to_ne_bytes(), &sized(key.as_bytes())])?;
        let mut answer = [0];
        self.read_exact(&mut answer)?;
        match answer {
            [0] => Ok(true),
            [1] => Ok(false),
            _ => Err(not_a_store()),
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(time_left(self.deadline)?))?;
        self.stream.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn time_left(deadline: Deadline) -> io::Result<Duration> {
    Some(deadline.remaining()).filter(|left| !left.is_zero()).ok_or(io::ErrorKind::TimedOut.into())
}

fn not_a_store() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the answer is not a TCPStore's")
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn server() -> (TcpListener, TcpStore) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = TcpStore::new("127.0.0.1".to_owned(), listener.local_addr().unwrap().port());
        (listener, store)
    }

    #[test]
    fn a_silent_server_times_out() {
        let (_listener, store) = server();
        let error = store.get("key", Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn a_huge_value_is_refused() {
        let (listener, store) = server();
        let client = std::thread::spawn(move || store.get("key", Duration::from_secs(60)));
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(&[0, 255, 255, 255, 255, 255, 255, 255, 255]).unwrap();
        assert_eq!(client.join().unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
