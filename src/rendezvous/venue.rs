//! Where rank 0 listens, and how the other ranks learn of it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::handshake::Credentials;
use super::secret::{digest, random, user_key};
use super::{Place, Settings, frame, lookup};
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::sys::{Endpoint, Socket, lock};

/// Starts a stored card, so that junk is not taken for one.
const CARD_TAG: [u8; 16] = *b"allhands card 1\n";
/// One request to a store or a resolver, so that an interrupt gets its turn.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The ports on which this process is forming a group, with that group's name.
static PORTS_IN_USE: Mutex<BTreeMap<u16, String>> = Mutex::new(BTreeMap::new());

/// How to reach one rendezvous.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(super) generation: u128,
    /// The name of its socket on its own host.
    pub(super) local: Option<u128>,
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) secret: Option<Vec<u8>>,
}

impl Card {
    pub(super) fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        let local = self.local.map(Endpoint::Local);
        local.into_iter().chain(self.addresses.iter().copied().map(Endpoint::Tcp))
    }

    pub(super) fn credentials(&self, token: Option<&[u8]>) -> Result<Credentials> {
        let secret = match token.or(self.secret.as_deref()) {
            Some(secret) => secret.into(),
            None => user_key()?.into(),
        };
        Ok(Credentials { secret, generation: self.generation })
    }
}

/// Rank 0's listeners. Its own socket on this host is always among them.
pub(crate) struct Venue {
    pub(super) listeners: Vec<Socket>,
    pub(crate) card: Card,
    pub(super) turn: Option<PortTurn>,
}

pub(super) enum Opening {
    Open(Venue),
    /// Another group of this process is forming on the same port.
    NotOurTurn,
    /// Something else listens there, and what to do about it.
    Taken(String),
}

impl Venue {
    pub(super) fn open(settings: &Settings, name: &str, deadline: Deadline) -> Result<Opening> {
        let venue = match &settings.place {
            Place::Local => match Self::on_this_host(local_card(settings, name)) {
                Err(error) if is_taken(&error) => {
                    let job = &settings.job;
                    return Ok(Opening::Taken(format!(
                        "duplicate rank: job {job:?} has a rank 0 on this host already"
                    )));
                }
                venue => venue?,
            },
            Place::Address { host, port } => {
                let Some(turn) = PortTurn::take(*port, name) else {
                    return Ok(Opening::NotOurTurn);
                };
                let card = Card { local: Some(random()), ..address_card(name, Vec::new()) };
                let mut venue = Self::on_this_host(card)?;
                match listen_at(settings, host, *port) {
                    Err(error) if is_taken(&error) => {
                        return Ok(Opening::Taken(format!(
                            "rank 0 cannot listen on {host}:{port}: the port is in use by another job or a \
                             duplicate rank 0; give this job a MASTER_PORT of its own"
                        )));
                    }
                    listener => venue.listeners.push(listener?),
                }
                Self { turn: Some(turn), ..venue }
            }
            Place::Store { store, carries_secret } => {
                let (bound, reachable) = match (settings.one_host, &settings.interface) {
                    (true, _) => (None, Vec::new()),
                    (false, None) => (Some(Ipv6Addr::UNSPECIFIED.into()), outward_addresses()?),
                    (false, Some(interface)) => {
                        let ip = interface_address(interface)?;
                        (Some(ip), vec![ip])
                    }
                };
                let mut venue = Self::anywhere(bound, &reachable)?;
                if *carries_secret && settings.token.is_none() {
                    venue.card.secret = Some(random::<[u8; 32]>().into());
                }
                let value = frame::encode(&(CARD_TAG, &venue.card));
                store
                    .set(&key(name), &value, deadline.remaining())
                    .context("publish the rendezvous address")?;
                venue
            }
        };
        Ok(Opening::Open(venue))
    }

    /// Listens on this host, and on a free port of `bound`, which others reach at `reachable`.
    pub(crate) fn anywhere(bound: Option<IpAddr>, reachable: &[IpAddr]) -> Result<Self> {
        let card = Card {
            generation: random(),
            local: Some(random()),
            addresses: Vec::new(),
            secret: None,
        };
        let mut venue = Self::on_this_host(card)?;
        if let Some(ip) = bound.filter(|_| !reachable.is_empty()) {
            let listener = listen(ip, 0).context(format_args!("listen on {ip}"))?;
            let port = listener.local_address().map_or(0, |address| address.port());
            venue.card.addresses = reachable.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
            venue.listeners.push(listener);
        }
        Ok(venue)
    }

    fn on_this_host(card: Card) -> Result<Self> {
        let listeners = card.local.iter().map(|&name| Socket::listen(&Endpoint::Local(name)));
        let listeners = listeners.collect::<io::Result<_>>().context("listen on this host")?;
        Ok(Self { listeners, card, turn: None })
    }
}

/// The card that is on offer now. It may be stale.
pub(super) fn read_card(settings: &Settings, name: &str, deadline: Deadline) -> io::Result<Card> {
    let deadline = deadline.at_most(REQUEST_TIMEOUT);
    match &settings.place {
        Place::Local => Ok(local_card(settings, name)),
        Place::Address { host, port } => {
            let addresses = match fixed_address(settings, host) {
                Some(ip) => vec![SocketAddr::new(ip, *port)],
                None => lookup(host, *port, deadline)?,
            };
            Ok(address_card(name, addresses))
        }
        Place::Store { store, .. } => {
            let value = store.get(&key(name), deadline.remaining())?.unwrap_or_default();
            match value.get(4..).and_then(frame::decode) {
                Some((CARD_TAG, card)) => Ok(card),
                _ => Err(io::Error::other("which has published no address")),
            }
        }
    }
}

/// Saves the next group's ranks from trying a dead address, which they would survive.
pub(super) fn withdraw_card(settings: &Settings, name: &str) {
    if let Place::Store { store, .. } = &settings.place {
        let _ = store.set(&key(name), &[], Duration::from_secs(1));
    }
}

fn key(name: &str) -> String {
    format!("allhands/{name}")
}

fn local_card(settings: &Settings, name: &str) -> Card {
    let generation = digest(&(&settings.job, name, rustix::process::getuid().as_raw()));
    Card { generation, local: Some(generation), addresses: Vec::new(), secret: None }
}

fn address_card(name: &str, addresses: Vec<SocketAddr>) -> Card {
    Card { generation: digest(&name), local: None, addresses, secret: None }
}

/// The address to use where no lookup is needed. A job on one host stays on loopback.
fn fixed_address(settings: &Settings, host: &str) -> Option<IpAddr> {
    match host.parse::<IpAddr>() {
        Ok(ip) if ip.is_loopback() || !settings.one_host => Some(ip),
        _ if settings.one_host || host == "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        _ => None,
    }
}

/// A host's own name often resolves to loopback, and an address may be translated on the way here,
/// so either means every interface.
fn listen_at(settings: &Settings, host: &str, port: u16) -> Result<Socket> {
    let everywhere = || listen(Ipv6Addr::UNSPECIFIED.into(), port);
    let listener = match fixed_address(settings, host) {
        None => everywhere(),
        Some(ip) => listen(ip, port).or_else(|error| match error.kind() {
            ErrorKind::AddrNotAvailable if !ip.is_loopback() => everywhere(),
            _ => Err(error),
        }),
    };
    listener.context(format_args!("listen on {host}:{port}"))
}

fn is_taken(error: &Error) -> bool {
    matches!(error, Error::Io { error, .. } if error.kind() == ErrorKind::AddrInUse)
}

/// `::` takes IPv4 too, and stands for `0.0.0.0` on a host without IPv6.
pub(super) fn listen(ip: IpAddr, port: u16) -> io::Result<Socket> {
    match Socket::listen(&Endpoint::Tcp(SocketAddr::new(ip, port))) {
        Err(error) if ip == Ipv6Addr::UNSPECIFIED && error.kind() != ErrorKind::AddrInUse => {
            listen(Ipv4Addr::UNSPECIFIED.into(), port)
        }
        other => other,
    }
}

/// The interfaces that other hosts might reach, IPv4 first.
fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    let mut interfaces = if_addrs::get_if_addrs().context("list the network interfaces")?;
    interfaces.retain(|interface| !interface.is_link_local());
    interfaces.sort_by_key(|interface| interface.ip().is_ipv6());
    Ok(interfaces)
}

fn outward_addresses() -> Result<Vec<IpAddr>> {
    let outward = interfaces()?.into_iter().filter(|interface| !interface.is_loopback());
    Ok(outward.map(|interface| interface.ip()).collect())
}

/// The address of an interface, given by its name or by one of its addresses.
pub(super) fn interface_address(wanted: &str) -> Result<IpAddr> {
    let interfaces = interfaces()?;
    let found =
        interfaces.iter().find(|found| found.name == wanted || Ok(found.ip()) == wanted.parse());
    found.map(if_addrs::Interface::ip).ok_or_else(|| {
        let known: Vec<_> =
            interfaces.iter().map(|known| format!("{} ({})", known.name, known.ip())).collect();
        Error::Config(format!(
            "there is no interface {wanted:?} (ALLHANDS_INTERFACE); this host has {}",
            known.join(", ")
        ))
    })
}

/// Lets groups with different names form on one port, one after another.
pub(super) struct PortTurn(Option<u16>);

impl PortTurn {
    fn take(port: u16, name: &str) -> Option<Self> {
        let mut ports = lock(&PORTS_IN_USE);
        match ports.get(&port) {
            // A second rank 0 of the same group goes on to fail at the bind.
            Some(holder) => (holder == name).then(|| Self(None)),
            None => {
                ports.insert(port, name.to_owned());
                Some(Self(Some(port)))
            }
        }
    }
}

impl Drop for PortTurn {
    fn drop(&mut self) {
        self.0.map(|port| lock(&PORTS_IN_USE).remove(&port));
    }
}
