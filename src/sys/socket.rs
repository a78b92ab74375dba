//! One non-blocking stream socket type for both TCP and this host's abstract Unix addresses.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use super::fork::PrivateFd;
use super::timespec;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// Where a socket listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// An abstract Unix address: it leaves no file, and only this host can reach it.
    Local(u128),
    Tcp(SocketAddr),
}

impl Endpoint {
    fn address(&self) -> io::Result<SocketAddrAny> {
        Ok(match self {
            Self::Local(name) => {
                SocketAddrUnix::new_abstract_name(format!("allhands/{name:032x}").as_bytes())?
                    .into()
            }
            Self::Tcp(address) => (*address).into(),
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("the job's socket on this host"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Socket(PrivateFd);

impl Socket {
    pub(crate) fn listen(endpoint: &Endpoint) -> io::Result<Self> {
        let (socket, address) = Self::open(endpoint)?;
        if address.address_family() == AddressFamily::INET6 {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    /// Starts to connect. A failure that takes time shows in the first read.
    pub(crate) fn connect(endpoint: &Endpoint) -> io::Result<Self> {
        let (socket, address) = Self::open(endpoint)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        // Retrying a closed port of this host ends with the kernel lending us that very port.
        if socket.local_address().map(Endpoint::Tcp).as_ref() == Some(endpoint) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(socket)
    }

    fn open(endpoint: &Endpoint) -> io::Result<(Self, SocketAddrAny)> {
        let address = endpoint.address()?;
        let family = address.address_family();
        let open = || Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?);
        let socket = Self(PrivateFd::open(open)?);
        if family != AddressFamily::UNIX {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            // Accepted sockets inherit this from their listener.
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        Ok((socket, address))
    }

    pub(crate) fn accept(&self) -> io::Result<Self> {
        PrivateFd::open(|| Ok(net::accept_with(self, FLAGS)?)).map(Self)
    }

    /// This end's address, for TCP.
    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        canonical(net::getsockname(self).ok()?)
    }

    /// The other end's address, for TCP.
    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        canonical(net::getpeername(self).ok()??)
    }

    /// Has the kernel break an idle TCP connection whose other end is silent for `timeout`.
    pub(crate) fn keep_alive(&self, timeout: Duration) -> io::Result<()> {
        const PROBES: u32 = 4;
        let interval = (timeout / PROBES).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        if self.local_address().is_some() {
            sockopt::set_tcp_keepidle(self, interval)?;
            sockopt::set_tcp_keepintvl(self, interval)?;
            sockopt::set_tcp_keepcnt(self, PROBES)?;
            sockopt::set_socket_keepalive(self, true)?;
        }
        Ok(())
    }

    /// For TCP within one machine, where nothing can be congested. The system's default may be BBR,
    /// whose pacing halves the speed there. Reno is in every kernel, and open to every user.
    pub(crate) fn stop_pacing(&self) {
        // It fails for a Unix socket, and then there is no pacing to stop.
        let _ = sockopt::set_tcp_congestion(self, "reno");
    }

    /// Reads what has arrived, which may be nothing. The end of the stream is an error.
    pub(crate) fn read(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let control = &mut RecvAncillaryBuffer::default();
        match net::recvmsg(self, parts, control, RecvFlags::empty()).map(|read| read.bytes) {
            Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")),
            other => zero_if_not_ready(other),
        }
    }

    /// Writes what fits, which may be nothing.
    pub(crate) fn write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let control = &mut SendAncillaryBuffer::default();
        zero_if_not_ready(net::sendmsg(self, parts, control, SendFlags::NOSIGNAL))
    }

    pub(crate) fn send_fd(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fds = [fd];
        control.push(SendAncillaryMessage::ScmRights(&fds));
        net::sendmsg(self, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// `WouldBlock` until the descriptor is there.
    pub(crate) fn receive_fd(&self) -> io::Result<PrivateFd> {
        PrivateFd::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            net::recvmsg(self, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
            let fd = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            fd.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
        })
    }

    /// Sleeps until a socket can be written (`true`) or read (`false`), or for `timeout`.
    pub(crate) fn wait<'a>(sockets: impl IntoIterator<Item = (&'a Self, bool)>, timeout: Duration) {
        let interest = |write| if write { PollFlags::OUT } else { PollFlags::IN };
        let mut fds: Vec<_> = sockets
            .into_iter()
            .map(|(socket, write)| PollFd::new(socket, interest(write)))
            .collect();
        // A signal only ends the sleep early, and the caller looks again anyway.
        let _ = rustix::event::poll(&mut fds, Some(&timespec(timeout)));
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn zero_if_not_ready(result: rustix::io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other?),
    }
}

/// A dual-stack listener shows IPv4 peers as IPv6 addresses.
fn canonical(address: SocketAddrAny) -> Option<SocketAddr> {
    let mut address = SocketAddr::try_from(address).ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}
