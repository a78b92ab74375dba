//! What the kernel says that this process holds.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener};

use allhands::testing;

/// What each open descriptor refers to.
pub fn descriptors() -> Vec<String> {
    let targets =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

pub fn mappings() -> Vec<String> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().map(str::to_owned).collect()
}

/// The CPU time of all its threads, in hundredths of a second.
pub fn cpu_ticks() -> u64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

pub fn tcp_listeners() -> Vec<SocketAddr> {
    tcp_sockets("0A")
}

/// This end's address for each.
pub fn tcp_connections() -> Vec<SocketAddr> {
    tcp_sockets("01")
}

fn tcp_sockets(state: &str) -> Vec<SocketAddr> {
    let ours = descriptors();
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[3] == state && ours.contains(&format!("socket:[{}]", row[9])))
        .map(|row| address(row[1]))
        .collect()
}

/// The kernel prints an address as 32-bit words in this machine's byte order.
fn address(text: &str) -> SocketAddr {
    let (ip, port) = text.split_once(':').unwrap();
    let word = |start| u32::from_str_radix(&ip[start..start + 8], 16).unwrap().to_ne_bytes();
    let bytes: Vec<u8> = (0..ip.len()).step_by(8).flat_map(word).collect();
    let v6 = |_| IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).unwrap());
    let ip = <[u8; 4]>::try_from(&bytes[..]).map_or_else(v6, IpAddr::from);
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}

/// An address that is this test's alone: it holds the same port at 127.0.0.1 meanwhile.
pub struct Spot {
    pub address: SocketAddr,
    _hold: Option<TcpListener>,
}

impl Spot {
    pub fn new() -> Self {
        let mut hold = None;
        let port = testing::shared(|| {
            hold.insert(TcpListener::bind("127.0.0.1:0").unwrap()).local_addr().unwrap().port()
        });
        Self { address: SocketAddr::from(([127, 0, 0, 2], port)), _hold: hold }
    }
}
