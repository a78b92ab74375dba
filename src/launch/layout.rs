//! Which ranks this host starts, and the variables that tell each its place in the job.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::{env, io, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::call::MAX_RANKS;
use crate::error::{Context, Error, Result};
use crate::rendezvous::launchers::run;
use crate::rendezvous::variables::Variables;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    /// How many ranks each host has.
    pub(super) ranks: Vec<usize>,
    pub(super) node: usize,
    pub(super) host: Option<String>,
    pub(super) port: u16,
}

/// A checked layout, with what all of this host's ranks are told.
pub(super) struct Plan {
    ranks: Range<usize>,
    shared: Vec<(&'static str, String)>,
    _reservation: Option<OwnedFd>,
}

impl Layout {
    pub(super) fn plan(&self) -> Result<Plan> {
        let size = self.size()?;
        let first: usize = self.ranks[..self.node].iter().sum();
        let (local_size, nodes) = (self.ranks[self.node], self.ranks.len());
        let mut shared = vec![
            (run::SIZE, size.to_string()),
            ("WORLD_SIZE", size.to_string()),
            ("ROLE_WORLD_SIZE", size.to_string()),
            ("ROLE_NAME", "default".to_owned()),
            ("LOCAL_WORLD_SIZE", local_size.to_string()),
            ("GROUP_RANK", self.node.to_string()),
            ("GROUP_WORLD_SIZE", nodes.to_string()),
            ("TORCHELASTIC_RESTART_COUNT", "0".to_owned()),
            ("TORCHELASTIC_MAX_RESTARTS", "0".to_owned()),
            ("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned()),
        ];
        let (mut host, mut port, mut reservation) = (self.host.clone(), self.port, None);
        let id = if nodes == 1 { random_name()? } else { "none".to_owned() };
        if nodes == 1 {
            shared.extend([(run::ID, id.clone()), (run::SECRET, random_name()?)]);
            host.get_or_insert_with(|| Ipv4Addr::LOCALHOST.to_string());
            if port == 0 {
                let (socket, reserved) = reserve_port().context("reserve a port")?;
                (reservation, port) = (Some(socket), reserved);
            }
        } else if !Variables::of_process().is_set("ALLHANDS_FILE") {
            self.require_master()?;
        }
        shared.extend([("TORCHELASTIC_RUN_ID", id), ("MASTER_PORT", port.to_string())]);
        shared.extend(host.map(|host| ("MASTER_ADDR", host)));
        Ok(Plan { ranks: first..first + local_size, shared, _reservation: reservation })
    }

    fn size(&self) -> Result<usize> {
        let (node, nodes) = (self.node, self.ranks.len());
        let size = self.ranks.iter().fold(0, |sum: usize, &ranks| sum.saturating_add(ranks));
        Err(Error::Config(if node >= nodes {
            format!("node rank {node} is out of range: the job has {nodes} node(s), counted from 0")
        } else if self.ranks.contains(&0) {
            "each host needs at least 1 rank".to_owned()
        } else if size > MAX_RANKS {
            format!("a job has at most {MAX_RANKS} ranks, not {size}")
        } else {
            return Ok(size);
        }))
    }

    fn require_master(&self) -> Result<()> {
        let problem = match (&self.host, self.port) {
            (None, _) => "nothing says where node 0 is; give --master-addr",
            (_, 0) => "node 0 cannot tell the others what port 0 becomes; give --master-port",
            _ => return Ok(()),
        };
        Err(Error::Config(format!(
            "the job has {} nodes, and {problem}, or set ALLHANDS_FILE to a path on a shared disk",
            self.ranks.len()
        )))
    }
}

impl Plan {
    pub(super) fn ranks(&self) -> Range<usize> {
        self.ranks.clone()
    }

    pub(super) fn describe(&self, rank: usize, command: &mut Command) {
        // An outer launch's identity must not leak into a job that has none of its own.
        command.env_remove(run::ID).env_remove(run::SECRET).envs(self.shared.iter().cloned());
        command.envs([run::RANK, "RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.env("LOCAL_RANK", (rank - self.ranks.start).to_string());

        // Python would hold back its output on a pipe, and OpenMP give each rank every core.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = (self.ranks.len() > 1).then(|| (cores / self.ranks.len()).max(1));
        for (name, value) in [("PYTHONUNBUFFERED", Some(1)), ("OMP_NUM_THREADS", threads)] {
            let is_set =
                env::var_os(name).is_some() || command.get_envs().any(|(set, _)| set == name);
            if let (false, Some(value)) = (is_set, value) {
                command.env(name, value.to_string());
            }
        }
    }
}

/// Holds a port for torch's store. The kernel gives a bound port to nobody who asks for any port,
/// yet while this socket does not listen, a server that names it and sets `SO_REUSEADDR` can.
fn reserve_port() -> io::Result<(OwnedFd, u16)> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
    // Only now, so that the port is not one that another such socket holds.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}

/// 128 random bits, as text.
pub(crate) fn random_name() -> Result<String> {
    let mut bytes = [0; 16];
    let filled = getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()));
    filled.context("get random bytes")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_reserved_port_is_held_but_a_server_can_take_it() {
        let (_reservation, port) = reserve_port().unwrap();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let plain = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        assert_eq!(net::bind(&plain, &address), Err(rustix::io::Errno::ADDRINUSE));
        TcpListener::bind(address).unwrap();
    }
}
