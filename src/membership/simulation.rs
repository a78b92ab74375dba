//! The membership machine on a virtual clock, with seeded delay, loss, partitions and crashes.

mod world;

use std::collections::BTreeSet;
use std::time::Duration;

use super::doubt::NOTICE;
use super::machine::Departure;
use crate::error::Cause;
use world::{TIMEOUT, Weather, World};

const SECOND: Duration = Duration::from_secs(1);
const LOSSY: Weather = Weather { delay: Duration::from_millis(20), loss_percent: 10, machines: 1 };
const CALM: Weather = Weather { delay: Duration::from_millis(1), loss_percent: 0, machines: 1 };
const CLUSTER: Weather = Weather { machines: 8, ..CALM };

/// Many small groups, where races are dense, and a few up to the full size.
fn for_each_world(weather: Weather, scenario: impl Fn(&mut World)) {
    let small = (0..300).map(|seed| (2 + seed as usize % 15, seed));
    for (size, seed) in small.chain([(100, 1), (257, 2), (1024, 3)]) {
        let mut world = World::new(size, seed, weather);
        // Spreads the ranks' heartbeats.
        let moment = world.up_to(2 * SECOND);
        world.run_for(moment);
        scenario(&mut world);
    }
}

/// `leavers` go in a random order, within `span` of each other.
fn leave_within(world: &mut World, mut leavers: Vec<usize>, span: Duration) {
    let gap = span / leavers.len().max(1) as u32;
    while !leavers.is_empty() {
        let (index, pause) = (world.below(leavers.len()), world.up_to(gap * 2));
        world.leave(leavers.swap_remove(index));
        world.run_for(pause);
    }
}

/// A random share of the ranks, which leaves at least two.
fn some_ranks(world: &mut World) -> Vec<usize> {
    let (size, percent) = (world.size(), world.below(100));
    let spared = [world.below(size), world.below(size - 1)];
    let spared = [spared[0], (spared[0] + 1 + spared[1]) % size];
    (0..size).filter(|rank| world.below(100) < percent && !spared.contains(rank)).collect()
}

#[test]
fn a_healthy_group_on_a_lossy_network_stays_quiet() {
    for_each_world(LOSSY, |world| {
        world.run_for(TIMEOUT + 5 * SECOND);
        world.assert_everyone(|rank| rank.failure.is_none() && rank.warnings.is_empty());
    });
}

#[test]
fn a_crash_reaches_everyone_in_logarithmic_time() {
    for_each_world(CALM, |world| {
        let victim = world.below(2) * world.below(world.size());
        world.crash(victim);
        world.run_for(CALM.delay * 2 * (world.size().ilog2() + 2));
        world.assert_everyone(
            |rank| matches!(&rank.failure, Some(Cause::Died { peer }) if peer.rank == victim),
        );
    });
}

#[test]
fn ranks_that_exit_on_a_failure_are_never_blamed() {
    for_each_world(LOSSY, |world| {
        world.exit_on_failure = true;
        let victims = [(); 2].map(|()| world.below(world.size()));
        victims.into_iter().for_each(|victim| world.crash(victim));
        world.run_for(10 * SECOND);
        for rank in (0..world.size()).filter(|rank| !victims.contains(rank)) {
            let blamed = world.ranks[rank].failure.as_ref().map(Cause::ranks);
            assert!(
                victims.iter().any(|&victim| blamed == Some(vec![victim])),
                "{world}: {blamed:?}"
            );
        }
    });
}

#[test]
fn a_frozen_rank_brings_a_warning_at_10_s_and_a_failure_at_60_s() {
    for_each_world(CALM, |world| {
        let victim = world.below(world.size());
        world.suspend(victim, 10 * TIMEOUT);
        world.run_for(8 * SECOND);
        world.assert_everyone(|rank| rank.warnings.is_empty());
        world.run_for(4 * SECOND);
        let name = format!(": rank {victim} (");
        world.assert_everyone(|rank| matches!(&rank.warnings[..], [only] if only.contains(&name)));
        world.run_for(46 * SECOND);
        world.assert_everyone(|rank| rank.failure.is_none() && rank.warnings.len() == 1);
        world.run_for(4 * SECOND);
        world.assert_everyone(|rank| matches!(&rank.failure, Some(Cause::Unresponsive { peer, .. }) if peer.rank == victim));
    });
}

#[test]
fn suspending_the_whole_job_costs_nothing() {
    for_each_world(LOSSY, |world| {
        for rank in 0..world.size() {
            let skew = world.up_to(SECOND);
            world.suspend(rank, 100 * TIMEOUT + skew);
        }
        world.run_for(100 * TIMEOUT + 15 * SECOND);
        world.assert_everyone(|rank| rank.failure.is_none() && rank.warnings.is_empty());
    });
}

#[test]
fn a_partition_that_heals_in_time_is_survived() {
    for_each_world(LOSSY, |world| {
        let side = some_ranks(world);
        world.partition(&side, 40 * SECOND);
        world.run_for(TIMEOUT + 5 * SECOND);
        world.assert_everyone(|rank| rank.failure.is_none());
    });
}

#[test]
fn each_side_of_a_lasting_partition_blames_the_other() {
    for_each_world(LOSSY, |world| {
        let mut side = some_ranks(world);
        side.extend(side.is_empty().then_some(0));
        world.exit_on_failure = true;
        world.partition(&side, 10 * TIMEOUT);
        world.run_for(TIMEOUT + 10 * SECOND);
        for (rank, state) in world.ranks.iter().enumerate() {
            let is_across = |other| side.contains(&other) != side.contains(&rank);
            let failure = &state.failure;
            assert!(
                matches!(failure, Some(Cause::Unresponsive { peer, .. }) if is_across(peer.rank)),
                "{world}: {failure:?}"
            );
        }
    });
}

#[test]
fn a_rank_that_a_failure_cannot_reach_is_in_doubt_until_it_does() {
    for_each_world(CLUSTER, |world| {
        let (side, culprit) = (some_ranks(world), world.below(world.size()));
        let (sleeper, nap) = ((culprit + 1) % world.size(), world.up_to(2 * SECOND));
        // The sleeper wakes to heartbeats that were sent before the cut.
        world.suspend(sleeper, nap);
        let moment = world.up_to(SECOND / 4);
        world.run_for(moment);
        world.partition(&side, 3 * SECOND);
        world.abort(culprit);
        world.run_for(NOTICE);
        for _ in 0..100 {
            world.assert_everyone(|rank| rank.failure.is_some() || rank.in_doubt_until > world.now);
            world.run_for(SECOND / 50);
        }
        world.assert_everyone(|rank| rank.failure.is_some());
    });
}

#[test]
fn doubt_outlasts_the_ranks_that_border_the_cut() {
    for seed in 0..200 {
        let mut world = World::new(5, seed, CLUSTER);
        world.partition(&[4], TIMEOUT);
        world.abort(4);
        world.run_for(NOTICE);
        let mut leavers = vec![3, 1, 0];
        for _ in 0..300 {
            if let Some(leaver) = leavers.pop_if(|_| world.below(40) == 0) {
                world.leave(leaver);
            }
            world.run_for(SECOND / 50);
            assert!(world.ranks[2].in_doubt_until > world.now, "{world}");
        }
    }
}

#[test]
fn doubt_needs_a_silence_and_ends_with_it() {
    for_each_world(CLUSTER, |world| {
        let leavers = some_ranks(world);
        leave_within(world, leavers.clone(), SECOND / 10);
        world.run_for(SECOND);
        world.assert_everyone(|rank| rank.in_doubt_until.is_zero());

        let stayer = (0..world.size()).find(|rank| !leavers.contains(rank)).unwrap();
        world.partition(&[stayer], NOTICE);
        world.run_for(NOTICE);
        world.assert_everyone(|rank| rank.in_doubt_until > world.now);
        world.run_for(NOTICE);
        world.assert_everyone(|rank| rank.failure.is_none() && rank.in_doubt_until < world.now);
    });
}

#[test]
fn departures_fail_nobody_and_never_cut_the_rest_apart() {
    for_each_world(LOSSY, |world| {
        let (leavers, span) = (some_ranks(world), world.up_to(SECOND / 2));
        leave_within(world, leavers.clone(), span);
        world.run_for(TIMEOUT + 5 * SECOND);
        let leavers = BTreeSet::from_iter(leavers);
        world.assert_everyone(|rank| rank.failure.is_none() && rank.departures.keys().eq(&leavers));
        // At least one goodbye says which collectives can no longer succeed.
        let said_goodbye = |departure: &Departure| departure.after.is_some();
        world.assert_everyone(|rank| {
            leavers.is_empty() || rank.departures.values().any(said_goodbye)
        });
        assert!(world.most_lines() <= 7, "{world}: a rank keeps {} lines", world.most_lines());

        let victim = (0..world.size()).find(|rank| !leavers.contains(rank)).unwrap();
        world.crash(victim);
        world.run_for(TIMEOUT);
        world.assert_everyone(|rank| {
            rank.failure.as_ref().is_some_and(|cause| cause.ranks() == [victim])
        });
    });
}

#[test]
fn ranks_that_all_leave_at_once_never_look_dead() {
    for_each_world(LOSSY, |world| {
        let span = world.up_to(LOSSY.delay * 20);
        leave_within(world, (0..world.size()).collect(), span);
        assert_eq!(world.ranks.iter().find_map(|rank| rank.failure.as_ref()), None, "{world}");
    });
}

#[test]
fn a_crash_among_departures_is_noticed_by_all_who_stay() {
    for_each_world(LOSSY, |world| {
        let (mut leavers, span) = (some_ranks(world), world.up_to(SECOND / 5));
        let victim = (0..world.size()).find(|rank| !leavers.contains(rank)).unwrap();
        let later = leavers.split_off(leavers.len() / 2);
        leave_within(world, leavers, span);
        world.crash(victim);
        leave_within(world, later, span);
        world.run_for(TIMEOUT);
        // If all its neighbours were leaving too, it is only known to be gone.
        world.assert_everyone(|rank| match &rank.failure {
            Some(cause) => cause.ranks() == [victim],
            None => rank.departures.contains_key(&victim),
        });
    });
}

#[test]
fn overlapping_surveys_hear_from_every_running_rank() {
    for (size, seed) in [(2, 0), (7, 1), (33, 2), (200, 3)] {
        let mut world = World::new(size, seed, LOSSY);
        let frozen = world.below(size);
        world.suspend(frozen, TIMEOUT);
        for survey in 1..=3 {
            let asker = (frozen + 1 + world.below(size - 1)) % size;
            world.survey(asker, survey);
            world.run_for(LOSSY.delay);
        }
        world.run_for(8 * SECOND);
        world.assert_everyone(|rank| {
            rank.answered.len() == size - 1 && rank.answered.values().all(|&survey| survey == 3)
        });
    }
}
