//! One thing to measure, and how nccl-tests counts its bytes.

use clap::ValueEnum;
use serde::Serialize;

use crate::{DType, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Collective {
    #[value(aliases = ["all_reduce", "allreduce"])]
    AllReduce,
    #[value(aliases = ["all_gather", "allgather"])]
    AllGather,
    Broadcast,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    Reduce,
    Gather,
    Scatter,
    #[value(aliases = ["all_to_all", "alltoall"])]
    AllToAll,
    #[value(alias = "all_gather_uneven")]
    AllGatherUneven,
    #[value(alias = "all_to_all_uneven")]
    AllToAllUneven,
    #[value(aliases = ["send_recv", "sendrecv"])]
    SendRecv,
    Barrier,
}

impl Collective {
    pub(super) fn name(self) -> String {
        self.to_possible_value().expect("no variant is hidden").get_name().to_owned()
    }

    pub(super) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub(super) fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the result replaces the input.
    pub(super) fn is_in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast)
    }

    /// How many blocks of `count` elements the larger buffer holds.
    pub(super) fn blocks(self, ranks: usize) -> usize {
        match self {
            Self::Barrier => 0,
            Self::AllReduce | Self::Reduce | Self::Broadcast | Self::SendRecv => 1,
            _ => ranks,
        }
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that must cross one link.
    pub(super) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Reduce | Self::Broadcast | Self::SendRecv => 1.0,
            _ => others,
        }
    }
}

/// One call, as one rank sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) collective: Collective,
    pub(super) dtype: DType,
    pub(super) op: ReduceOp,
    pub(super) root: usize,
    /// Elements in one block.
    pub(super) count: usize,
    pub(super) rank: usize,
    pub(super) ranks: usize,
}

impl Case {
    /// The length of the larger buffer.
    pub(super) fn bytes(&self) -> usize {
        self.count * self.dtype.size() * self.collective.blocks(self.ranks)
    }

    /// The elements that go from one rank to another. The uneven collectives pair a short block with
    /// a long one, so that their buffers are as long as the even ones'.
    pub(super) fn block_length(&self, from: usize, to: usize) -> usize {
        let place = match self.collective {
            Collective::AllGatherUneven => from,
            Collective::AllToAllUneven => (from + to) % self.ranks,
            _ => return self.count,
        };
        match place % 2 {
            0 if place + 1 == self.ranks => self.count,
            0 => self.count - self.count / 2,
            _ => self.count + self.count / 2,
        }
    }

    /// The length of the block from each rank, which is also that of the block for it.
    pub(super) fn counts(&self) -> Vec<usize> {
        (0..self.ranks).map(|from| self.block_length(from, self.rank)).collect()
    }

    /// The ranks that this one sends to and receives from, in a ring.
    pub(super) fn neighbours(&self) -> (usize, usize) {
        ((self.rank + 1) % self.ranks, (self.rank + self.ranks - 1) % self.ranks)
    }
}
