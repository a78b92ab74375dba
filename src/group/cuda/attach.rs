//! Making a communicator. The ranks first tell each other what they found, so that one rank's
//! missing driver is everyone's clear error rather than a wait inside NCCL.

use std::collections::BTreeMap;
use std::env;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use serde::{Deserialize, Serialize};

use super::CudaGroup;
use super::session::{Equipment, Session};
use crate::call::{Call, Kind};
use crate::cuda::{IntoStream, Nccl, UniqueId, Version};
use crate::error::{CudaError, Error, Ranks, Result, group_ranks};
use crate::group::Group;
use crate::sys::Local;

/// The first release that has `NCCL_MULTI_RANK_GPU_ENABLE`.
const SHARES_GPUS: Version = Version(23003);

/// What a rank has found.
#[derive(Serialize, Deserialize)]
struct Card {
    nccl: i32,
    gpu: String,
    /// NCCL takes ranks that differ in `NCCL_HOSTID` to be on different hosts, and so GPUs.
    host_id: Option<String>,
    may_share: bool,
}

impl Group {
    /// Gives this group a GPU on each rank. Every rank calls it, with an ordinal such as its
    /// [`local_rank`](Self::local_rank), or with the cudarc stream that calls should go on.
    ///
    /// It touches no other GPU. If any rank lacks a driver, NCCL or a GPU of its own, all get an
    /// error, and the group goes on working on host memory.
    pub fn attach_cuda(&self, stream: impl IntoStream) -> Result<CudaGroup> {
        self.check_outside_section()?;
        self.attach_stream(stream.into_stream())
    }

    fn attach_stream(&self, stream: Result<Arc<CudaStream>>) -> Result<CudaGroup> {
        let found = stream.and_then(|stream| Ok((prepare(&stream)?, stream)));
        let cards = self.swap_cards(found.as_ref().map(|((_, card), _)| card));
        let ((equipment, _), stream) = found?;
        self.compare(&cards?)?;

        // Made only now, because an id that is never used keeps a thread and a socket for good.
        let mut id = UniqueId([0; 128]);
        if self.rank() == 0 {
            let abort = |error: &_| drop(self.shared.membership.abort(format!("{error}")));
            id = equipment.nccl.unique_id().inspect_err(abort)?;
        }
        self.broadcast(&mut id.0, 0)?;

        let session = Local::new(Session::start(self, equipment, id)?);
        let cuda = CudaGroup { group: self.handle(), session, stream: Local::new(stream) };
        let connect = cuda.submit(Call::new(Kind::AttachCuda), |queue| {
            (queue.settle)()?;
            queue.warm_up()?;
            queue.barrier()
        });
        connect?.wait().map(|()| cuda)
    }

    /// Gives every rank's card, or the first rank's error.
    fn swap_cards(&self, card: Result<&Card, &Error>) -> Result<Vec<Card>> {
        let mine = postcard::to_stdvec(&card.map_err(Error::to_string)).unwrap_or_default();
        let mut lengths = vec![0; self.size()];
        let lengths_call = Call::new(Kind::AttachCuda);
        self.all_gather_bytes(
            lengths_call,
            bytemuck::bytes_of(&mine.len()),
            bytemuck::cast_slice_mut(&mut lengths),
        )?;
        let mut all = vec![0; lengths.iter().sum()];
        self.all_gather_uneven(&mine, &mut all, &lengths)?;

        let mut rest = &all[..];
        let cards = lengths.iter().enumerate().map(|(rank, &length)| {
            let card = postcard::from_bytes(rest.split_off(..length).unwrap_or_default());
            card.unwrap_or_else(|error| Err(error.to_string())).map_err(|message| {
                CudaError::Elsewhere { peer: self.shared.membership.roster.peer(rank), message }
                    .into()
            })
        });
        cards.collect()
    }

    fn compare(&self, cards: &[Card]) -> Result<(), CudaError> {
        let versions =
            group_ranks(cards.iter().map(|card| Version(card.nccl).to_string()).enumerate());
        if versions.len() > 1 {
            let each = versions
                .iter()
                .map(|(ranks, version)| format!("{} loaded {version}", Ranks(ranks)));
            return Err(CudaError::MixedVersions(each.collect::<Vec<_>>().join("; ")));
        }
        let mut users = BTreeMap::<_, Vec<usize>>::new();
        for (rank, card) in cards.iter().enumerate() {
            users.entry((&card.gpu, &card.host_id)).or_default().push(rank);
        }
        let is_refused = |ranks: &Vec<usize>| {
            ranks.len() > 1 && !ranks.iter().all(|&rank| cards[rank].may_share)
        };
        users.into_values().filter(is_refused).min().map_or(Ok(()), |ranks| {
            let (uuid, host) =
                (cards[ranks[0]].gpu.clone(), self.shared.membership.roster.peer(ranks[0]).host);
            Err(CudaError::SharedDevice { ranks, uuid, host })
        })
    }
}

/// Does everything that can fail on one rank alone.
fn prepare(stream: &CudaStream) -> Result<(Equipment, Card)> {
    if is_set("NCCL_COMM_BLOCKING") {
        let why =
            "NCCL_COMM_BLOCKING is set, and a blocking communicator cannot be aborted; unset it";
        return Err(Error::Config(why.to_owned()));
    }
    let nccl = Nccl::get()?;
    let equipment = Equipment::new(nccl, stream)?;
    let card = Card {
        nccl: nccl.version.0,
        gpu: equipment.device.uuid()?,
        host_id: env::var("NCCL_HOSTID").ok(),
        may_share: nccl.version >= SHARES_GPUS && is_set("NCCL_MULTI_RANK_GPU_ENABLE"),
    };
    Ok((equipment, card))
}

fn is_set(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| value.trim().parse().is_ok_and(|value: i64| value != 0))
}
