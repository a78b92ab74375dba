//! Name lookup that obeys a deadline.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::{io, thread};

use crate::deadline::Deadline;

/// The addresses of `host`, which is a name or an IPv4 or IPv6 address.
pub(crate) fn lookup(host: &str, port: u16, deadline: Deadline) -> io::Result<Vec<SocketAddr>> {
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    let target = (host.to_owned(), port);
    within(deadline, move || Ok(target.to_socket_addrs()?.collect()))
        .map_err(|error| io::Error::new(error.kind(), format!("cannot resolve {host:?}: {error}")))
}

/// Runs a call that cannot be interrupted on a thread, which is abandoned at the deadline.
pub(super) fn within<T: Send + 'static>(
    deadline: Deadline,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("allhands-wait".to_owned()).spawn(move || {
        let _ = sender.send(call());
    })?;
    let result = receiver.recv_timeout(deadline.remaining()).or(Err(io::ErrorKind::TimedOut))?;
    let _ = thread.join();
    result
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn literal_addresses_need_no_time() {
        let now = Deadline::after(Duration::ZERO);
        for (host, address) in
            [("127.0.0.1", "127.0.0.1:7"), ("::1", "[::1]:7"), ("[::1]", "[::1]:7")]
        {
            assert_eq!(lookup(host, 7, now).unwrap(), [address.parse().unwrap()]);
        }
    }

    #[test]
    fn names_are_resolved() {
        let addresses = lookup("localhost", 7, Deadline::after(Duration::from_secs(60))).unwrap();
        assert!(addresses[0].ip().is_loopback());
    }

    #[test]
    fn a_stuck_call_is_abandoned() {
        let (_release, stuck) = mpsc::channel::<()>();
        let result = within(Deadline::after(Duration::from_millis(10)), move || Ok(stuck.recv()));
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
