//! Sends and receives. Each is matched on the host with its other half, as a message without data.

use std::fmt;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::check::Check;
use super::{CudaGroup, Work};
use crate::call::{Call, Kind};
use crate::cuda::{Lease, Operation};
use crate::element::Plain;
use crate::error::{Error, Result};
use crate::group::messages::unpaired;
use crate::rendezvous::Lane;

/// A send or a receive, for [`CudaGroup::exchange`].
pub struct CudaTransfer<'a> {
    peer: usize,
    lane: Lane,
    call: Call,
    data: Box<dyn Lend + 'a>,
}

/// A buffer without its type.
trait Lend {
    fn lend<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, String>;
}

struct Outgoing<'a, B, T>(&'a B, std::marker::PhantomData<T>);
struct Incoming<'a, B, T>(&'a mut B, std::marker::PhantomData<T>);

impl<B: DevicePtr<T>, T> Lend for Outgoing<'_, B, T> {
    fn lend<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, String> {
        Lease::read(self.0, stream)
    }
}

impl<B: DevicePtrMut<T>, T> Lend for Incoming<'_, B, T> {
    fn lend<'a>(&'a mut self, stream: &'a CudaStream) -> Result<Lease<'a>, String> {
        Lease::write(self.0, stream)
    }
}

impl<'a> CudaTransfer<'a> {
    /// Sends `data` to rank `to`.
    pub fn send<T: Plain>(data: &'a impl DevicePtr<T>, to: usize) -> Self {
        let call = Call::of::<T>(Kind::Message, data.len());
        Self {
            peer: to,
            lane: Lane::Outgoing,
            call,
            data: Box::new(Outgoing(data, Default::default())),
        }
    }

    /// Fills `data` from rank `from`, which must send the same type and length.
    pub fn recv<T: Plain>(data: &'a mut impl DevicePtrMut<T>, from: usize) -> Self {
        let call = Call::of::<T>(Kind::Message, data.len());
        Self {
            peer: from,
            lane: Lane::Incoming,
            call,
            data: Box::new(Incoming(data, Default::default())),
        }
    }
}

impl fmt::Debug for CudaTransfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.lane == Lane::Outgoing { "to" } else { "from" };
        write!(f, "{} {direction} rank {}", self.call, self.peer)
    }
}

impl CudaGroup {
    /// Sends `data` to rank `to`. It holds up this rank's later calls on the GPU until that rank
    /// receives, so two ranks that both send first need [`exchange`](Self::exchange).
    pub fn send<T: Plain>(&self, data: &impl DevicePtr<T>, to: usize) -> Result<Work> {
        self.transfer("send", &mut [CudaTransfer::send(data, to)])
    }

    /// Fills `data` with the next message from rank `from`, which must have the same type and length.
    pub fn recv<T: Plain>(&self, data: &mut impl DevicePtrMut<T>, from: usize) -> Result<Work> {
        self.transfer("recv", &mut [CudaTransfer::recv(data, from)])
    }

    /// Runs sends and receives together, so their order cannot deadlock. A rank may send to itself.
    pub fn exchange(&self, transfers: &mut [CudaTransfer<'_>]) -> Result<Work> {
        self.transfer("exchange", transfers)
    }

    fn transfer(&self, name: &'static str, transfers: &mut [CudaTransfer<'_>]) -> Result<Work> {
        self.group.check_usable()?;
        transfers.iter().try_for_each(|transfer| self.group.check_peer(name, transfer.peer))?;
        let described =
            transfers.iter().map(|transfer| (transfer.peer, transfer.lane, transfer.call));
        let (own, remote): (Vec<_>, Vec<_>) =
            described.partition(|(peer, ..)| *peer == self.rank());
        let own = |lane| own.iter().filter(move |own| own.1 == lane).map(|own| own.2);
        if !own(Lane::Outgoing).eq(own(Lane::Incoming)) {
            return Err(unpaired(name));
        }

        let (mut leases, mut operations) = (Vec::new(), Vec::new());
        for CudaTransfer { peer, lane, data, .. } in transfers {
            let lease = data
                .lend(&self.stream)
                .map_err(|why| Error::InvalidArgument(format!("{name}: {why}")))?;
            operations.push(match lane {
                Lane::Outgoing => Operation::Send { from: lease.span, peer: *peer },
                _ => Operation::Receive { to: lease.span, peer: *peer },
            });
            leases.push(lease);
        }
        self.submit_checked(name, Check::Messages(remote), |queue| queue.run(&operations))
    }
}
