//! Several hosts, each a network namespace of the test's own.

use std::fs;

use allhands::testing::{self, Harness, Network};
use allhands::{Group, ReduceOp};

use super::silence::HEARTBEAT_TIMEOUT;
use super::system::{tcp_connections, tcp_listeners};
use super::{CALLS, assert_blamed, check_sum, meet, until_it_fails};
use crate::harness::network;
use crate::reference::{check_everything, check_moves, check_reductions};

/// Each rank's host: uneven, and interleaved.
const HOSTS: [usize; 6] = [0, 1, 0, 2, 1, 0];

fn cluster(network: &Network) -> Harness {
    Harness::processes(HOSTS.len()).on(network, &HOSTS)
}

fn check_briefly(group: &Group) {
    for len in [3, 70_001] {
        check_reductions::<f32>(group, ReduceOp::Sum, len);
        check_moves::<u8>(group, len);
    }
}

/// Runs a shell command on a host, in the test's own process only.
fn configure(network: &Network, host: usize, script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(testing::shared(|| network
        .command(host, "sh")
        .args(["-ec", &script])
        .status()
        .unwrap()
        .success()));
}

/// Each rank's advertised address, once the group has worked.
fn doors(harness: Harness) -> Vec<String> {
    harness.run_all(|group| {
        check_briefly(group);
        Ok(tcp_listeners().iter().map(|door| door.ip().to_string()).collect())
    })
}

#[test]
fn every_call_is_right_across_uneven_hosts() {
    let Some(network) = network(3) else { return };
    let places = cluster(&network).run_all(|group| {
        check_everything(group);
        Ok((group.local_rank(), group.local_size()))
    });
    assert_eq!(places, [(0, 3), (0, 2), (1, 3), (0, 1), (1, 2), (2, 3)]);
}

#[test]
fn ranks_advertise_the_address_that_reached_rank_0() {
    let Some(network) = network(3) else { return };
    assert_eq!(doors(cluster(&network)), HOSTS.map(Network::address));
    assert_eq!(
        doors(cluster(&network).env("MASTER_ADDR", Network::address_v6(0))),
        HOSTS.map(Network::address_v6)
    );
}

#[test]
fn hosts_with_only_ipv6_meet_through_a_file() {
    let Some(network) = network(3) else { return };
    (0..3).for_each(|host| configure(&network, host, "ip -4 address flush dev eth0"));
    let mut disk = None;
    let path = testing::shared(|| disk.insert(tempfile::tempdir().unwrap()).path().join("meeting"));
    assert_eq!(doors(cluster(&network).env("ALLHANDS_FILE", path)), HOSTS.map(Network::address_v6));
}

#[test]
fn a_host_name_that_resolves_to_loopback_on_its_own_host_works() {
    let Some(network) = network(3) else { return };
    let mut disk = None;
    let folder = testing::shared(|| {
        let folder = disk.insert(tempfile::tempdir().unwrap()).path();
        fs::write(folder.join("own"), "127.0.1.1 first.test\n").unwrap();
        fs::write(folder.join("other"), format!("{} first.test\n", Network::address(0))).unwrap();
        folder.to_owned()
    });
    let mut harness = cluster(&network).env("MASTER_ADDR", "first.test");
    for (rank, host) in HOSTS.into_iter().enumerate() {
        let names = folder.join(if host == 0 { "own" } else { "other" });
        let script = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
        harness =
            harness.wrap(rank, ["unshare", "--mount", "sh", "-c", script, names.to_str().unwrap()]);
    }
    assert_eq!(doors(harness), HOSTS.map(Network::address));
}

#[test]
fn the_chosen_interface_carries_all_traffic() {
    let Some(network) = network(3) else { return };
    let second = |host: usize| format!("10.78.0.{}", host + 1);
    for host in 0..3 {
        configure(
            &network,
            host,
            &format!("ip address add {}/24 dev eth0 label eth0:fast", second(host)),
        );
    }
    let used = cluster(&network).env("ALLHANDS_INTERFACE", "eth0:fast").run_all(|group| {
        check_briefly(group);
        check_briefly(&group.subgroup(&[5, 4, 3, 2, 1, 0])?);
        let mut used = Vec::from_iter(
            [tcp_listeners(), tcp_connections()].concat().iter().map(|end| end.ip().to_string()),
        );
        used.dedup();
        Ok(used)
    });
    assert_eq!(used, HOSTS.map(|host| [second(host)]));

    let report = cluster(&network).env("ALLHANDS_INTERFACE", "ib0").run(|me| me.join().map(drop));
    report.failure(3).assert_says("no interface \"ib0\"").assert_says("eth0 (10.77.0.3)");
}

#[test]
fn an_address_that_others_cannot_reach_is_an_error_that_says_what_to_set() {
    let Some(network) = network(3) else { return };
    configure(&network, 2, "ip address add 10.79.0.1/24 dev eth0 label eth0:lost");
    let report = cluster(&network)
        .rank_env(3, "ALLHANDS_INTERFACE", "eth0:lost")
        .run(|me| me.join().map(drop));
    assert_blamed(&report, 3, "ALLHANDS_INTERFACE");
}

#[test]
fn a_cut_link_names_a_rank_on_its_other_side() {
    let Some(network) = network(3) else { return };
    let report = cluster(&network).env(HEARTBEAT_TIMEOUT.0, HEARTBEAT_TIMEOUT.1).run(|me| {
        let group = me.join()?;
        CALLS[1](&group)?;
        if me.rank() == 0 {
            me.cut(1);
        }
        until_it_fails(&group, CALLS[1])
    });
    for (rank, host) in HOSTS.into_iter().enumerate() {
        let [blamed] = report.failure(rank).assert_says("cut off").blamed()[..] else {
            panic!("{report}")
        };
        assert_ne!(HOSTS[blamed] == 1, host == 1, "\n{report}");
    }
}

#[test]
fn deaths_departures_and_mismatches_cross_hosts() {
    let Some(network) = network(3) else { return };
    let with_rank_4 = |fault: fn(&testing::Rank, Group) -> allhands::Result<()>| {
        cluster(&network).run(move |me| {
            let group = me.join()?;
            check_sum(&group)?;
            if me.rank() == 4 { fault(me, group) } else { group.broadcast(&mut [0_u8], 0) }
        })
    };
    assert_blamed(&with_rank_4(|me, _group| me.die()), 4, "died");
    assert_blamed(&with_rank_4(|_, group| group.destroy()), 4, "left after call #1");
    let report = with_rank_4(|_, group| group.broadcast(&mut [0_u8], 2));
    (0..6).for_each(|rank| _ = report.failure(rank).assert_says("root=0").assert_says("root=2"));
}

#[test]
fn sub_groups_span_hosts_or_stay_on_one() {
    let Some(network) = network(3) else { return };
    let sizes = cluster(&network).run_all(|world| {
        let rank = world.rank();
        let across = world.split(Some(u64::from(rank >= 3)), -(rank as i64))?.unwrap();
        assert_eq!(across.rank(), 2 - rank % 3);
        check_briefly(&across);
        check_sum(&across.subgroup(&[1, 2, 0])?)?;

        let doors = tcp_listeners().len();
        let beside =
            world.subgroup(&Vec::from_iter((0..6).filter(|&other| HOSTS[other] == HOSTS[rank])))?;
        check_briefly(&beside);
        assert_eq!(tcp_listeners().len(), doors);
        Ok((across.local_size(), beside.size()))
    });
    assert_eq!(sizes, [(2, 3), (1, 2), (2, 3), (1, 1), (1, 2), (1, 3)]);
}

#[test]
fn data_connections_open_only_where_they_are_needed() {
    let Some(network) = network(3) else { return };
    let report = cluster(&network).run(|me| {
        let group = me.join()?;
        let count = |place| {
            meet(me, &format!("before {place}"));
            let count = tcp_connections().len();
            meet(me, &format!("after {place}"));
            count
        };
        let control = count("joining");
        assert!(control <= 5);
        check_sum(&group)?;
        let reduced = count("the all-reduce");
        match me.rank() {
            2 => group.send(&[1_u8], 4)?,
            4 => group.recv(&mut [0_u8], 2)?,
            _ => {}
        }
        Ok((reduced - control, count("the message") - reduced))
    });
    let (for_all_reduce, for_message): (Vec<_>, Vec<_>) = report.values().into_iter().unzip();
    assert_eq!(Vec::from_iter((0..6).filter(|&rank| for_all_reduce[rank] > 0)), [0, 1, 3]);
    assert_eq!(for_message, [0, 0, 1, 0, 1, 0]);
}

#[test]
fn a_job_on_one_host_listens_on_that_host_only() {
    let Some(network) = network(1) else { return };
    let harness = || Harness::processes(3).on(&network, &[0; 3]).env("ALLHANDS_INTERFACE", "eth0");
    assert_eq!(doors(harness()), [""; 3]);
    assert_eq!(doors(harness().env("ALLHANDS_SHM", "0")), ["127.0.0.1"; 3]);

    // Where the launcher says that all ranks are here, that holds for the rendezvous too.
    let torchrun = [("ALLHANDS_RANK", ""), ("WORLD_SIZE", "3"), ("LOCAL_WORLD_SIZE", "3")];
    let harness =
        torchrun.into_iter().fold(harness(), |harness, (name, value)| harness.env(name, value));
    let harness =
        (0..3).fold(harness, |harness, rank| harness.rank_env(rank, "RANK", rank.to_string()));
    let report = harness.run(|me| {
        let listening = || {
            while tcp_listeners().is_empty() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            let doors = tcp_listeners();
            me.post("rank 0 listens");
            assert!(doors.iter().all(|door| door.ip().is_loopback()), "{doors:?}");
        };
        std::thread::scope(|scope| {
            if me.rank() == 0 {
                drop(scope.spawn(listening))
            } else {
                me.wait_for("rank 0 listens")
            }
            check_sum(&me.join()?)
        })
    });
    report.values();
}
