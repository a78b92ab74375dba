//! The comparison of a call with the other ranks', which runs on the host beside the stream.

use std::sync::Arc;

use super::flight::Flight;
use crate::call::Call;
use crate::error::Result;
use crate::group::{Group, Transfer};
use crate::host::{Blocks, Engine};
use crate::rendezvous::Lane;

/// What the ranks compare. Each is the host's form of the call, without its data.
pub(super) enum Check {
    Call(Call),
    AllGatherUneven(Call, Vec<usize>),
    /// The counts to send, and those to receive.
    AllToAllUneven(Call, [Vec<usize>; 2]),
    Messages(Vec<(usize, Lane, Call)>),
}

impl Check {
    /// Hands the comparison to the group's background threads, and has `flight` wait for it.
    pub(super) fn start(self, group: &Group, flight: &Arc<Flight>) -> Result<()> {
        match self {
            Self::Call(call) => collective(group, flight, call, |group, call| {
                group.run(call, Engine::agree).map(drop)
            }),
            Self::AllGatherUneven(call, counts) => {
                collective(group, flight, call, move |group, call| {
                    let offsets = vec![0; counts.len() + 1];
                    group.all_gather_uneven_bytes(call, &counts, &[], &mut [], &offsets)
                })
            }
            Self::AllToAllUneven(call, [sent, received]) => {
                collective(group, flight, call, move |group, call| {
                    let nothing = Blocks::Even(0);
                    group.route_counted(
                        call,
                        [&sent, &received],
                        (&[], nothing),
                        (&mut [], nothing),
                    )
                })
            }
            Self::Messages(messages) => messages
                .into_iter()
                .try_for_each(|(peer, lane, call)| message(group, flight, (peer, lane), call)),
        }
    }
}

fn collective(
    group: &Group,
    flight: &Arc<Flight>,
    call: Call,
    compare: impl FnOnce(&Group, Call) -> Result<()> + Send + 'static,
) -> Result<()> {
    let numbered = Arc::clone(flight);
    let pending = group.start(call.on_device(), move |group, call| {
        numbered.number(group.shared.membership.journal.next());
        compare(group, *call)
    });
    pending.map(|pending| flight.await_check(pending))
}

fn message(group: &Group, flight: &Flight, (peer, lane): (usize, Lane), call: Call) -> Result<()> {
    let describe: fn(&mut Call, usize) -> Transfer<'_> = match lane {
        Lane::Outgoing => |call, to| Transfer::send::<u8>(&[], to).described_as(*call),
        _ => |call, from| Transfer::recv::<u8>(&mut [], from).described_as(*call),
    };
    let pending = group.start_transfer(flight.id().name, (peer, lane), call.on_device(), describe);
    pending.map(|pending| flight.await_check(pending))
}
