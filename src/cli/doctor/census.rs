//! What every rank of a group has, and what is amiss between them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};

use crate::Group;
use crate::cli::gpus::{Gpu, Inventory};
use crate::error::{Context, Ranks, Result, group_ranks};

#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    host: String,
    local_rank: usize,
    release: String,
    inventory: Inventory,
}

impl Member {
    pub(super) fn of(group: &Group, inventory: Inventory) -> Self {
        Self {
            host: group.peer(group.rank()).map(|peer| peer.host).unwrap_or_default(),
            local_rank: group.local_rank(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
            inventory,
        }
    }

    /// The usual choice: the GPU of its local rank, or the only one that its launcher left visible.
    fn ordinal(&self) -> usize {
        self.local_rank.checked_rem(self.inventory.gpus.len()).unwrap_or(0)
    }

    fn gpu(&self) -> Option<&Gpu> {
        self.inventory.gpus.get(self.ordinal())
    }
}

/// The members, in rank order.
pub(super) struct Census(Vec<Member>);

impl Census {
    pub(super) fn take(group: &Group, member: Member) -> Result<Self> {
        let mine =
            postcard::to_stdvec(&member).map_err(io::Error::other).context("describe this rank")?;
        let mut lengths = vec![0; group.size()];
        group.all_gather(&[mine.len()], &mut lengths)?;
        let mut all = vec![0; lengths.iter().sum()];
        group.all_gather_uneven(&mine, &mut all, &lengths)?;
        let mut rest = &all[..];
        let next = |_| {
            let (member, after) = postcard::take_from_bytes(rest).map_err(io::Error::other)?;
            rest = after;
            Ok(member)
        };
        lengths
            .iter()
            .map(next)
            .collect::<io::Result<_>>()
            .map(Self)
            .context("read a rank's description")
    }

    pub(super) fn ordinal(&self, rank: usize) -> usize {
        self.0[rank].ordinal()
    }

    /// Each host and its ranks.
    pub(super) fn hosts(&self) -> Vec<(String, String)> {
        let hosts = self.ranks_by(|member| Some(member.host.clone())).into_iter();
        hosts.map(|(ranks, host)| (host, Ranks(&ranks).to_string())).collect()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.idle_gpus();
        warnings.extend(self.shared_gpus());
        let mut compare = |what: &str, version: fn(&Member) -> Option<String>| {
            let versions =
                self.ranks_by(|member| Some(version(member).unwrap_or("none".to_owned())));
            if versions.len() > 1 {
                let list: Vec<_> = versions
                    .iter()
                    .map(|(ranks, version)| format!("{version} on {}", Ranks(ranks)))
                    .collect();
                warnings.push(format!("{what} differs: {}", list.join("; ")));
            }
        };
        compare("allhands", |member| Some(member.release.clone()));
        compare("the driver", |member| member.inventory.driver.clone().ok());
        compare("NCCL", |member| Some(member.inventory.nccl.clone().ok()?.0));
        warnings
    }

    /// What stands in the way of one NCCL communicator over the group, if anything.
    pub(super) fn why_no_nccl(&self) -> Option<String> {
        let lacking = self.ranks_by(|member| match (member.gpu(), &member.inventory.nccl) {
            (None, _) => Some("no GPU".to_owned()),
            (_, Err(_)) => Some("no NCCL".to_owned()),
            _ => None,
        });
        let lacking = lacking.first().map(|(ranks, lack)| format!("{lack} on {}", Ranks(ranks)));
        lacking.or_else(|| self.shared_gpus().next())
    }

    fn idle_gpus(&self) -> Vec<String> {
        let mut seen: BTreeSet<_> =
            self.0.iter().filter_map(|member| Some(&member.gpu()?.uuid)).collect();
        let mut idle = BTreeMap::<_, Vec<_>>::new();
        for member in &self.0 {
            for (ordinal, gpu) in member.inventory.gpus.iter().enumerate() {
                if seen.insert(&gpu.uuid) {
                    idle.entry(&member.host).or_default().push(ordinal.to_string());
                }
            }
        }
        let warning = |(host, ordinals): (_, Vec<_>)| {
            format!(
                "no rank would use GPU {} on {host}; `allhands run` starts one rank per GPU",
                ordinals.join(", ")
            )
        };
        idle.into_iter().map(warning).collect()
    }

    fn shared_gpus(&self) -> impl Iterator<Item = String> {
        let users = self.ranks_by(|member| Some(member.gpu()?.uuid.clone())).into_iter();
        users
            .filter(|(ranks, _)| ranks.len() > 1)
            .map(|(ranks, uuid)| format!("{} would share {uuid}", Ranks(&ranks)))
    }

    fn ranks_by(&self, key: impl Fn(&Member) -> Option<String>) -> Vec<(Vec<usize>, String)> {
        group_ranks(
            self.0.iter().enumerate().filter_map(|(rank, member)| Some((rank, key(member)?))),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(host: &str, local_rank: usize, uuids: &[&str], nccl: &str) -> Member {
        let gpu = |uuid: &&str| Gpu { name: String::new(), uuid: uuid.to_string(), memory: 0 };
        let inventory = Inventory {
            gpus: uuids.iter().map(gpu).collect(),
            driver: Ok("12.4".to_owned()),
            nccl: Ok((nccl.to_owned(), String::new())),
        };
        Member { host: host.to_owned(), local_rank, release: String::new(), inventory }
    }

    #[test]
    fn points_out_idle_gpus_shared_gpus_and_mixed_versions() {
        let four = ["a0", "a1", "a2", "a3"];
        let census = Census(vec![
            member("a", 0, &four, "2.22"),
            member("a", 1, &four, "2.22"),
            member("b", 0, &["b0"], "2.22"),
            member("b", 1, &["b0"], "2.27"),
        ]);
        let warnings = census.warnings();
        assert!(warnings[0].starts_with("no rank would use GPU 2, 3 on a;"), "{warnings:?}");
        assert_eq!(
            warnings[1..],
            ["ranks 2-3 would share b0", "NCCL differs: 2.22 on ranks 0-2; 2.27 on rank 3"]
        );
        assert_eq!(census.why_no_nccl().unwrap(), "ranks 2-3 would share b0");
    }

    #[test]
    fn one_visible_gpu_for_each_rank_is_healthy() {
        let census = Census(vec![member("a", 0, &["a0"], "2.22"), member("a", 1, &["a1"], "2.22")]);
        assert_eq!((census.warnings(), census.why_no_nccl()), (Vec::new(), None));
    }
}
