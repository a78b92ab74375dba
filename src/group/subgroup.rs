//! Groups made of some of a group's ranks. Each is a group in its own right, with its own failures.

use super::messages::Transfer;
use super::{Group, builder};
use crate::call::{Call, Kind};
use crate::error::{Error, Result};
use crate::host::Blocks;
use crate::rendezvous::{self, Arrival, Settings, Venue};

/// Room for a card with one address.
const INVITATION_SIZE: usize = 128;

impl Group {
    /// Divides the group: ranks with the same `color` form a group, in the order of `key` and then of
    /// their rank here. Every rank calls it, and one with no color gets no group.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let mine = [u64::from(color.is_some()), color.unwrap_or(0), key.cast_unsigned()];
        let mut all = vec![[0_u64; 3]; self.size()];
        self.run(Call::new(Kind::Split), |engine, op| {
            let (input, output) = (bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
            engine.all_gather(op, input, output, Blocks::Even(input.len()))
        })?;
        let mut members: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][..2] == mine[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2].cast_signed());
        color.map(|_| self.subgroup(&members)).transpose()
    }

    /// Forms a group in which `members[i]` has rank `i`. Only the members call it, all with the same list.
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        self.check()?;
        let rank = self.rank_among(members)?;
        let roster = &self.shared.membership.roster;
        let one_host = members
            .iter()
            .all(|&member| roster.members[member].machine == roster.members[self.rank()].machine);
        let address = roster.members[self.rank()].address.map(|address| address.ip());
        let digest = rendezvous::digest(&members);
        let settings = Settings {
            rank,
            size: members.len(),
            one_host,
            job: format!("the sub-group with the member list {digest:x}"),
            interface: address.filter(|_| !one_host).map(|ip| ip.to_string()),
            timeout: self.timeout,
            ..self.shared.settings.clone()
        };

        let call = Call::of::<u64>(Kind::Subgroup, members.len()).digest(digest as u64);
        let mut invitation = [0_u8; INVITATION_SIZE];
        let arrival = if rank == 0 {
            let ip = address.filter(|_| !one_host);
            let venue = Venue::anywhere(ip, ip.as_slice())?;
            postcard::to_slice(&venue.card, &mut invitation).expect("a card with one address fits");
            let send = |&member: &usize| Transfer::send(&invitation, member).described_as(call);
            self.transfer("subgroup", &mut members[1..].iter().map(send).collect::<Vec<_>>())?;
            Arrival::Hosting(venue)
        } else {
            self.transfer(
                "subgroup",
                &mut [Transfer::recv(&mut invitation, members[0]).described_as(call)],
            )?;
            Arrival::Invited(rendezvous::decode(&invitation).expect("the leader sent a card"))
        };
        let give_up = || {
            if self.shared.interrupt.as_ref().is_some_and(|interrupted| interrupted()) {
                self.shared.membership.abort("it was interrupted");
            }
            self.check()
        };
        builder::form(settings, arrival, &give_up, self.shared.interrupt.clone())
    }

    fn rank_among(&self, members: &[usize]) -> Result<usize> {
        let mut listed = vec![false; self.size()];
        for &member in members {
            self.check_peer("subgroup", member)?;
            if std::mem::replace(&mut listed[member], true) {
                return Err(Error::InvalidArgument(format!(
                    "subgroup: rank {member} is listed twice"
                )));
            }
        }
        members.iter().position(|&member| member == self.rank()).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "subgroup: rank {} is not a member, and only members call it",
                self.rank()
            ))
        })
    }
}
