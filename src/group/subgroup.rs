//! Groups made of some of a group's ranks. Each is a group in its own right, with its own failures.

use std::thread;

use super::messages::Transfer;
use super::{Group, builder};
use crate::call::{Call, CallId, Kind};
use crate::deadline::SLICE;
use crate::error::{Cause, Error, Peer, Result};
use crate::host::Blocks;
use crate::rendezvous::{self, Arrival, Settings, Venue};

/// Room for a card with one address.
type Invitation = [u8; 128];
const BLANK: Invitation = [0; _];

/// A sub-group that is about to form.
struct Draft {
    name: &'static str,
    /// Their ranks in the parent.
    members: Vec<usize>,
    settings: Settings,
    /// Only the first member has one.
    venue: Option<Venue>,
}

impl Group {
    /// Divides the group: ranks with the same `color` form a group, in the order of `key` and then of
    /// their rank here. Every rank calls it, and one with no color gets no group.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let mine = [u64::from(color.is_some()), color.unwrap_or(0), key.cast_unsigned()];
        let mut all = vec![[0_u64; 3]; self.size()];
        let (mut draft, mut invitations) = (None, vec![BLANK; self.size()]);
        self.run(Call::new(Kind::Split), |engine, op| {
            let (input, output) = (bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
            engine.all_gather(op, input, output, Blocks::Even(input.len()))?;
            let mut members: Vec<_> =
                (0..self.size()).filter(|&rank| all[rank][..2] == mine[..2]).collect();
            members.sort_by_key(|&rank| all[rank][2].cast_signed());
            draft = color.map(|_| self.draft("split", members)).transpose()?;
            let mine = draft.as_ref().map_or(BLANK, Draft::invitation);
            engine.all_gather(op, &mine, invitations.as_flattened_mut(), Blocks::Even(mine.len()))
        })?;
        draft.map(|draft| self.form(&invitations[draft.members[0]], draft)).transpose()
    }

    /// Forms a group in which `members[i]` has rank `i`. Only the members call it, all with the same list.
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        self.check()?;
        self.check_members(members)?;
        let draft = self.draft("subgroup", members.to_vec())?;
        let digest = rendezvous::digest(&members) as u64;
        let call = Call::of::<u64>(Kind::Subgroup, members.len()).digest(digest);
        let transfer = |transfers: &mut dyn Iterator<Item = Transfer<'_>>| {
            let described = transfers.map(|transfer| transfer.described_as(call));
            self.transfer("subgroup", &mut described.collect::<Vec<_>>())
        };
        // All call on the lowest, so lists in different orders meet and are found to differ. It
        // answers once all have come, so a late member has a call's time, not a rendezvous's.
        let (lowest, mine) =
            (members.iter().copied().fold(self.rank(), usize::min), draft.invitation());
        let mut invitations = vec![mine; members.len()];
        if self.rank() == lowest {
            let others =
                members.iter().zip(&mut invitations).filter(|(member, _)| **member != lowest);
            transfer(&mut others.map(|(&member, theirs)| Transfer::recv(theirs, member)))?;
            let others = members.iter().filter(|&&member| member != lowest);
            transfer(&mut others.map(|&member| Transfer::send(&invitations[0], member)))?;
        } else {
            let both = [Transfer::send(&mine, lowest), Transfer::recv(&mut invitations[0], lowest)];
            transfer(&mut both.into_iter())?;
        }
        self.form(&invitations[0], draft)
    }

    fn draft(&self, name: &'static str, members: Vec<usize>) -> Result<Draft> {
        let roster = &self.shared.membership.roster;
        let own = &roster.members[self.rank()];
        let one_host = members.iter().all(|&member| roster.members[member].machine == own.machine);
        let ip = own.address.filter(|_| !one_host).map(|address| address.ip());
        let settings = Settings {
            rank: members.iter().take_while(|&&member| member != self.rank()).count(),
            size: members.len(),
            one_host,
            job: format!("the sub-group with the member list {:x}", rendezvous::digest(&members)),
            interface: ip.map(|ip| ip.to_string()),
            timeout: self.timeout,
            ..self.shared.settings.clone()
        };
        let venue = (settings.rank == 0).then(|| Venue::anywhere(ip, ip.as_slice())).transpose();
        let venue = venue.map_err(|error| self.fail_to_form(name, &members, error))?;
        Ok(Draft { name, members, settings, venue })
    }

    fn form(&self, invitation: &Invitation, draft: Draft) -> Result<Self> {
        let Draft { name, members, settings, venue } = draft;
        let arrival = venue.map_or_else(
            || {
                Arrival::Invited(
                    rendezvous::decode(invitation).expect("the first member sent a card"),
                )
            },
            Arrival::Hosting,
        );
        let give_up = || {
            if self.shared.interrupt.as_ref().is_some_and(|interrupted| interrupted()) {
                self.shared.membership.abort("it was interrupted");
            }
            self.check()
        };
        builder::form(settings, arrival, &give_up, self.shared.interrupt.clone())
            .map_err(|error| self.fail_to_form(name, &members, error))
    }

    /// A sub-group that does not form fails this group, with a cause in this group's ranks.
    #[cold]
    fn fail_to_form(&self, name: &'static str, members: &[usize], error: Error) -> Error {
        let membership = &self.shared.membership;
        let mut watch = self.watch(CallId::unnumbered(name));
        let here = |peer: &Peer| membership.roster.peer(members[peer.rank]);
        let cause = match (membership.failure(), error.cause()) {
            (Some(cause), _) => cause.clone(),
            // This group is about to learn why that member went, which may be a third rank's doing.
            (_, Some(Cause::Died { peer } | Cause::Aborted { peer, .. })) => loop {
                match watch.lost(members[peer.rank], None) {
                    Ok(()) => thread::sleep(SLICE / 10),
                    Err(error) => return error,
                }
            },
            (_, Some(Cause::Unreachable { from, peer, detail })) => Cause::Unreachable {
                from: members[*from],
                peer: here(peer),
                detail: detail.clone(),
            },
            (_, Some(Cause::NoCoordinator { detail, .. })) => {
                let (from, peer) = (self.rank(), membership.roster.peer(members[0]));
                Cause::Unreachable {
                    from,
                    peer,
                    detail: format!("the sub-group's first member, {detail}"),
                }
            }
            (_, Some(Cause::Unresponsive { peer, silence })) => {
                Cause::Unresponsive { peer: here(peer), silence: *silence }
            }
            (_, Some(Cause::Missing { ranks, size, waited })) => {
                let mut ranks: Vec<_> = ranks.iter().map(|&rank| members[rank]).collect();
                ranks.sort_unstable();
                Cause::Missing { ranks, size: *size, waited: *waited }
            }
            _ => {
                membership.abort(format!("it could not form a sub-group: {error}"));
                return error;
            }
        };
        watch.fail(cause)
    }

    fn check_members(&self, members: &[usize]) -> Result<()> {
        let mut listed = vec![false; self.size()];
        for &member in members {
            self.check_peer("subgroup", member)?;
            if std::mem::replace(&mut listed[member], true) {
                return Err(Error::InvalidArgument(format!(
                    "subgroup: rank {member} is listed twice"
                )));
            }
        }
        listed[self.rank()].then_some(()).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "subgroup: rank {} is not a member, and only members call it",
                self.rank()
            ))
        })
    }
}

impl Draft {
    /// Blank unless this is the first member.
    fn invitation(&self) -> Invitation {
        let mut invitation = BLANK;
        if let Some(venue) = &self.venue {
            postcard::to_slice(&venue.card, &mut invitation).expect("a card with one address fits");
        }
        invitation
    }
}
