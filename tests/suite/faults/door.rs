//! Who gets into a job, and what those who do not can cost it.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use allhands::testing::{Harness, Outcome, Report};
use allhands::{Builder, Error, Group, ReduceOp, Refusal, Store};

use super::system::{self, Spot};
use super::{Wiring, check_sum, meet};

fn at(address: SocketAddr) -> impl Fn(usize, Builder) -> Builder {
    move |_, builder| builder.address(address.ip().to_string(), address.port())
}

#[derive(Clone, Default)]
struct Shelf(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for Shelf {
    fn set(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        self.0.lock().unwrap().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

fn connect(address: SocketAddr) -> TcpStream {
    loop {
        match TcpStream::connect(address) {
            Ok(stream) if stream.local_addr().unwrap() != address => return stream,
            _ => thread::sleep(Duration::from_millis(5)),
        }
    }
}

fn wait_for_hangup(mut stream: &TcpStream) {
    let end = stream.read_to_end(&mut Vec::new());
    assert!(end.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionReset));
}

/// Returns the connections that are still open and silent.
fn pester(address: SocketAddr) -> Vec<TcpStream> {
    (0..50).for_each(|_| drop(connect(address)));
    let wrong_proof = [&49_u32.to_le_bytes()[..], &[0; 49]].concat();
    let junk: [&[u8]; 5] =
        [b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4], &[1, 1, 0, 0], &[0; 4], &wrong_proof];
    for bytes in junk {
        let mut stream = connect(address);
        stream.write_all(bytes).unwrap();
        wait_for_hangup(&stream);
    }
    let mut silent: Vec<_> = (0..400).map(|_| connect(address)).collect();
    // It keeps a bounded number of those, so the oldest have to go.
    silent.drain(..250).for_each(|stream| wait_for_hangup(&stream));
    silent.last().unwrap().write_all(&[40, 0, 0, 0, 1, 2]).unwrap();
    silent
}

#[test]
fn strangers_at_the_rendezvous_take_no_place_and_delay_nobody() {
    let spot = Spot::new();
    let address = spot.address;
    let report = Harness::processes(3).configure(at(address)).run(move |me| {
        let _silent = (me.rank() == 2).then(|| pester(address));
        check_sum(&me.join()?)
    });
    report.values();
}

#[test]
fn strangers_do_not_harm_a_group_that_has_formed() {
    let report = Wiring::Tcp.processes(3).run(|me| {
        let group = me.join()?;
        let [door] = system::tcp_listeners()[..] else { panic!("a rank has one TCP door") };
        let _silent = pester(door);
        meet(me, "the siege");
        // Its data connections have yet to come in through those doors.
        check_sum(&group)
    });
    report.values();
}

#[test]
fn a_wrong_secret_job_or_size_is_refused_and_the_job_goes_on() {
    let (spot, shelf) = (Spot::new(), Shelf::default());
    let harnesses = [
        Harness::threads(3).configure(at(spot.address)),
        Harness::threads(3).configure(move |_, builder| builder.store(shelf.clone())),
    ];
    for harness in harnesses {
        let report = harness.run(|me| {
            if me.rank() == 2 {
                let refusal = |builder: Builder| match builder.build() {
                    Err(Error::Refused(refusal)) => refusal,
                    other => panic!("{other:?}"),
                };
                assert_eq!(refusal(me.builder().token("a guess")), Refusal::Secret);
                assert!(Refusal::Secret.to_string().contains("ALLHANDS_TOKEN"));
                assert!(matches!(refusal(me.builder().job("other")), Refusal::Job { ours, .. } if ours == "other"));
                assert_eq!(refusal(me.builder().size(4)), Refusal::Size { ours: 4, theirs: 3 });
            }
            check_sum(&me.join()?)
        });
        report.values();
    }
}

/// What rank 1 says after meeting a server that answers every connection with `greeting`.
fn error_at_a_server_that_says(greeting: &'static [u8]) -> Error {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let builder =
        at(server.local_addr().unwrap())(1, Group::builder().rank(1).size(3).token("secret"));
    let rank = thread::spawn(|| builder.rendezvous_timeout(Duration::from_secs(3)).build());
    server.set_nonblocking(true).unwrap();
    let mut callers = Vec::new();
    while !rank.is_finished() {
        match server.accept() {
            Ok((mut caller, _)) => callers.push((caller.write_all(greeting), caller)),
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    }
    rank.join().unwrap().unwrap_err()
}

#[test]
fn another_version_is_refused() {
    let error = error_at_a_server_that_says(b"\x09\0\0\0allhands\x63");
    assert!(matches!(error, Error::Refused(Refusal::Version { theirs: 99, .. })), "{error}");
}

#[test]
fn another_program_at_the_address_is_reported() {
    let error = error_at_a_server_that_says(b"SSH-2.0-server\r\n");
    assert!(error.to_string().contains("something that is not allhands answered"), "{error}");
}

/// A job of 3 with a fourth thread that claims `rank`, once `is_time`. Rank 2 comes after the refusal.
fn with_a_twin(
    harness: Harness,
    rank: usize,
    is_time: impl Fn() -> bool + Send + Sync + 'static,
) -> Report<()> {
    harness
        .configure(move |seat, builder| builder.size(3).rank(if seat == 3 { rank } else { seat }))
        .run(move |me| {
            match me.rank() {
                2 => me.wait_for("a refusal"),
                3 => (0..)
                    .take_while(|_| !is_time())
                    .for_each(|_| thread::sleep(Duration::from_millis(1))),
                _ => {}
            }
            check_sum(&me.join().inspect_err(|_| me.post("a refusal"))?)
        })
}

#[track_caller]
fn assert_one_duplicate(report: &Report<()>) {
    let refused: Vec<_> =
        (0..4).filter(|&seat| *report.outcome(seat) != Outcome::Returned(())).collect();
    assert_eq!(refused.len(), 1, "\n{report}");
    report.failure(refused[0]).assert_says("duplicate rank");
}

#[test]
fn a_duplicate_rank_is_refused_and_the_job_goes_on() {
    for rank in [1, 0] {
        let (spot, shelf) = (Spot::new(), Shelf::default());
        assert_one_duplicate(&with_a_twin(Harness::threads(4), rank, || true));
        assert_one_duplicate(&with_a_twin(
            Harness::threads(4).configure(at(spot.address)),
            rank,
            || true,
        ));
        let cards = Arc::clone(&shelf.0);
        let harness = Harness::threads(4).configure(move |_, builder| builder.store(shelf.clone()));
        assert_one_duplicate(&with_a_twin(harness, rank, move || {
            !cards.lock().unwrap().is_empty()
        }));
    }
}

#[test]
fn two_jobs_on_one_host_never_mix() {
    let report = Harness::threads(6).run(|me| {
        let job = me.rank() % 2;
        let name = me
            .builder()
            .rank(me.rank() / 2)
            .size(3)
            .job(format!("{} job {job}", std::process::id()));
        (0..30).try_for_each(|_| {
            let mut sum = [10_u32.pow(job as u32)];
            name.clone().build()?.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!(sum[0], 3 * 10_u32.pow(job as u32));
            Ok(())
        })
    });
    report.values();
}

#[test]
fn named_groups_form_on_one_port_at_the_same_time() {
    let spot = Spot::new();
    let report = Harness::threads(3).configure(at(spot.address)).run(|me| {
        let form = |(name, value): (&str, u32)| {
            let mut sum = [value];
            me.builder().name(name).build()?.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum[0])
        };
        thread::scope(|scope| {
            let groups = [("a", 1), ("b", 10)].map(|group| scope.spawn(move || form(group)));
            groups
                .into_iter()
                .map(|group| group.join().unwrap())
                .collect::<allhands::Result<Vec<_>>>()
        })
    });
    assert_eq!(report.values(), [[3, 30]; 3]);
}
