//! Sends and receives between two ranks. They keep their order within a pair, and are independent of
//! the collectives.

use std::fmt;

use super::Group;
use super::arguments::bytes;
use super::background::Queue;
use super::nonblocking::Pending;
use crate::call::{Call, CallId, Kind};
use crate::element::Plain;
use crate::error::{Cause, Error, Result};
use crate::host::{Body, Mesh, Turn};
use crate::rendezvous::Lane;
use crate::sys::{AnySliceMut, BytesMut, lock};

/// A send or a receive, for [`Group::exchange`].
pub struct Transfer<'a> {
    peer: usize,
    call: Call,
    data: Data<&'a [u8], AnySliceMut<'a>>,
}

enum Data<Out, In> {
    Out(Out),
    In(In),
}

impl<'a> Transfer<'a> {
    /// Sends `data` to rank `to`.
    pub fn send<T: Plain>(data: &'a [T], to: usize) -> Self {
        Self {
            peer: to,
            call: Call::of::<T>(Kind::Message, data.len()),
            data: Data::Out(bytes(data)),
        }
    }

    /// Fills `data` from rank `from`, which must send the same type and length.
    pub fn recv<T: Plain>(data: &'a mut [T], from: usize) -> Self {
        Self {
            peer: from,
            call: Call::of::<T>(Kind::Message, data.len()),
            data: Data::In(AnySliceMut::new(data)),
        }
    }

    /// Has the two ends compare `call` instead of the data's own type and length.
    pub(crate) fn described_as(self, call: Call) -> Self {
        Self { call, ..self }
    }

    fn lane(&self) -> Lane {
        if matches!(self.data, Data::Out(_)) { Lane::Outgoing } else { Lane::Incoming }
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.lane() == Lane::Outgoing { "to" } else { "from" };
        write!(f, "{} {direction} rank {}", self.call, self.peer)
    }
}

impl Group {
    /// Sends `data` to rank `to`. At every size it waits for that rank's receive, so two ranks that
    /// both send first need [`exchange`](Self::exchange).
    pub fn send<T: Plain>(&self, data: &[T], to: usize) -> Result<()> {
        self.transfer("send", &mut [Transfer::send(data, to)])
    }

    /// Fills `data` with the next message from rank `from`, which must have the same type and length.
    pub fn recv<T: Plain>(&self, data: &mut [T], from: usize) -> Result<()> {
        self.transfer("recv", &mut [Transfer::recv(data, from)])
    }

    /// Runs sends and receives together, so their order cannot deadlock. A rank may send to itself.
    ///
    /// ```
    /// use allhands::{Group, Transfer};
    ///
    /// let group = Group::from_env()?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let mut theirs = [usize::MAX];
    /// group.exchange(&mut [Transfer::send(&[rank], next), Transfer::recv(&mut theirs, previous)])?;
    /// assert_eq!(theirs, [previous]);
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn exchange(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        self.transfer("exchange", transfers)
    }

    /// [`send`](Self::send) in the background, at once: it waits for no other call.
    pub fn start_send<T: Plain, B: AsRef<[T]> + Send + 'static>(
        &self,
        data: B,
        to: usize,
    ) -> Result<Pending<B>> {
        self.start_transfer("send", (to, Lane::Outgoing), data, |data, to| {
            Transfer::send(B::as_ref(data), to)
        })
    }

    /// [`recv`](Self::recv) in the background, at once: it waits for no other call.
    pub fn start_recv<T: Plain, B: AsMut<[T]> + Send + 'static>(
        &self,
        data: B,
        from: usize,
    ) -> Result<Pending<B>> {
        self.start_transfer("recv", (from, Lane::Incoming), data, |data, from| {
            Transfer::recv(data.as_mut(), from)
        })
    }

    pub(super) fn start_transfer<B: Send + 'static>(
        &self,
        name: &'static str,
        (peer, lane): (usize, Lane),
        data: B,
        transfer: fn(&mut B, usize) -> Transfer<'_>,
    ) -> Result<Pending<B>> {
        self.check_peer(name, peer)?;
        if peer == self.rank() {
            return Err(unpaired(name));
        }
        let mesh = self.mesh()?;
        let _in_order = lock(&self.shared.background.reserving);
        let turn = mesh.reserve(peer, lane);
        self.start_on(Queue::Messages(peer, lane), data, move |group, data| {
            group.run_transfers(name, &mesh, &mut [transfer(data, peer)], &[Some(turn)])
        })
    }

    pub(super) fn transfer(
        &self,
        name: &'static str,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        let mesh = self.mesh()?;
        transfers.iter().try_for_each(|transfer| self.check_peer(name, transfer.peer))?;
        self.copy_to_self(name, transfers)?;
        let _busy = self.shared.background.count_call();
        let turn = |transfer: &Transfer<'_>| {
            (transfer.peer != self.rank()).then(|| mesh.reserve(transfer.peer, transfer.lane()))
        };
        let turns: Vec<_> = transfers.iter().map(turn).collect();
        self.run_transfers(name, &mesh, transfers, &turns)
    }

    fn run_transfers(
        &self,
        name: &'static str,
        mesh: &Mesh,
        transfers: &mut [Transfer<'_>],
        turns: &[Option<Turn>],
    ) -> Result<()> {
        let mut watch = self.watch(CallId::unnumbered(name));
        watch.check_failure()?;
        let journal = &self.shared.membership.journal;
        journal.set_messaging(transfers.first().map(|transfer| transfer.peer));
        let remote = transfers
            .iter_mut()
            .zip(turns)
            .filter_map(|(transfer, turn)| Some(((*turn)?, transfer.call, transfer.data.open())));
        let mut remote: Vec<_> = remote.collect();
        let flows = remote.iter_mut().flat_map(|(turn, call, data)| {
            let body = match data {
                Data::Out(bytes) => Body::Out(bytes),
                Data::In(bytes) => Body::In(bytes.get()),
            };
            Mesh::message(*turn, *call, body)
        });
        mesh.run(&mut flows.collect::<Vec<_>>(), &mut watch)?;
        journal.set_messaging(None);
        Ok(())
    }

    fn copy_to_self(&self, name: &'static str, transfers: &mut [Transfer<'_>]) -> Result<()> {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for transfer in transfers.iter_mut().filter(|transfer| transfer.peer == self.rank()) {
            match transfer.data.open() {
                Data::Out(bytes) => sends.push((transfer.call, bytes)),
                Data::In(bytes) => receives.push((transfer.call, bytes)),
            }
        }
        if sends.len() != receives.len() {
            return Err(unpaired(name));
        }
        for ((sent, from), (expected, mut to)) in sends.into_iter().zip(receives) {
            if sent != expected {
                let cause = Cause::mismatch(None, [(self.rank(), sent), (self.rank(), expected)]);
                return Err(self.watch(CallId::unnumbered(name)).fail(cause));
            }
            to.get().copy_from_slice(from);
        }
        Ok(())
    }

    pub(crate) fn check_peer(&self, name: &str, peer: usize) -> Result<()> {
        let size = self.size();
        let out_of_range =
            || format!("{name}: rank {peer} is out of range for a group of size {size}");
        (peer < size).then_some(()).ok_or_else(|| Error::InvalidArgument(out_of_range()))
    }
}

impl Data<&[u8], AnySliceMut<'_>> {
    fn open(&mut self) -> Data<&[u8], BytesMut<'_>> {
        match self {
            Self::Out(bytes) => Data::Out(bytes),
            Self::In(values) => Data::In(values.bytes()),
        }
    }
}

pub(super) fn unpaired(name: &str) -> Error {
    Error::InvalidArgument(format!(
        "{name}: a rank's send to itself needs its receive in the same exchange"
    ))
}
