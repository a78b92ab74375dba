use super::*;

/// Resolves in an environment written as `A=1 B=2`, where a later value wins.
fn resolve_in(explicit: Explicit, environment: &str) -> (Result<Settings>, Vec<Finding>) {
    let lookup = |name: &str| {
        let mut pairs = environment.rsplit(' ').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
    };
    explain(explicit, Variables(&lookup))
}

fn settings(environment: &str) -> Settings {
    resolve_in(Explicit::default(), environment).0.unwrap()
}

fn meets(environment: &str) -> String {
    let (settings, findings) = resolve_in(Explicit::default(), environment);
    settings.unwrap();
    findings.into_iter().find(|finding| finding.setting == "meets").unwrap().value
}

const LOCAL: &str = "on this host, with no port";
const MASTER: &str = "MASTER_ADDR=node1 MASTER_PORT=1234";
const RUN: &str = "ALLHANDS_RANK=1 ALLHANDS_SIZE=2 ALLHANDS_RUN_ID=abc ALLHANDS_RUN_SECRET=key";
const PLAIN: &str = "RANK=2 WORLD_SIZE=3";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=77";
const MPICH: &str = "PMI_RANK=4 PMI_SIZE=5 MPI_LOCALNRANKS=1";
const SLURM: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_NTASKS=60 SLURM_JOB_ID=9 \
                     SLURM_STEP_ID=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]";

#[test]
fn the_first_source_with_a_rank_gives_the_size_too() {
    let sources = [RUN, PLAIN, OPEN_MPI, MPICH, SLURM];
    for first in 0..sources.len() {
        let found = settings(&format!("{MASTER} {}", sources[first..].join(" ")));
        assert_eq!((found.rank, found.size), (first + 1, first + 2));
    }
    assert_eq!(settings(&format!("WORLD_SIZE=99 {SLURM}")).size, 6);
}

#[test]
fn no_source_and_a_slurm_allocation_are_groups_of_one() {
    let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9";
    for environment in
        ["", "RANK= MASTER_PORT=0", batch, &format!("{batch} SLURM_STEP_ID=4294967290")]
    {
        assert_eq!(settings(environment).size, 1, "{environment}");
    }
}

#[test]
fn an_interactive_slurm_shell_is_no_launcher() {
    let shell = format!("{SLURM} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000");
    assert_eq!(resolve_in(Explicit::default(), &shell).1[0].value, "none");
}

#[test]
fn mistakes_name_the_variable() {
    for (environment, expected) in [
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
        ("PMI_SIZE=2", "PMI_RANK is not"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
        ("RANK=2 WORLD_SIZE=2", "rank 2 (from RANK) is out of range"),
        ("RANK=0 WORLD_SIZE=0", "from WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=65537", "1 to 65536 ranks"),
        (PLAIN, "set MASTER_ADDR"),
        (OPEN_MPI, "-x NAME=VALUE"),
        (&format!("{PLAIN} MASTER_ADDR=a"), "MASTER_PORT is not"),
        (&format!("{PLAIN} MASTER_ADDR=a:80 MASTER_PORT=80"), "with no port"),
        (&format!("{PLAIN} MASTER_ADDR=a MASTER_PORT=70000"), "MASTER_PORT is \"70000\""),
        (&format!("{PLAIN} MASTER_ADDR=localhost MASTER_PORT=0"), "MASTER_PORT is 0"),
        (&format!("{SLURM} SLURM_STEP_NODELIST=n["), "SLURM_STEP_NODELIST is \"n[\""),
        ("ALLHANDS_TIMEOUT=0", "ALLHANDS_TIMEOUT is \"0\""),
        ("ALLHANDS_HEARTBEAT_TIMEOUT=nan", "ALLHANDS_HEARTBEAT_TIMEOUT"),
        ("ALLHANDS_SHM=maybe", "ALLHANDS_SHM"),
    ] {
        let error = resolve_in(Explicit::default(), environment).0.err().expect(environment);
        assert!(error.to_string().contains(expected), "{environment}: {error}");
    }
}

#[test]
fn values_may_carry_quotes_and_line_ends() {
    let environment = "RANK=\"1\"\r WORLD_SIZE=\t2\r MASTER_ADDR='[::1]' MASTER_PORT=80\r \
                       ALLHANDS_TIMEOUT=None ALLHANDS_HEARTBEAT_TIMEOUT=1.5s ALLHANDS_SHM=False";
    let found = settings(environment);
    assert_eq!((found.rank, found.size, found.timeout, found.shared_memory), (1, 2, None, false));
    assert_eq!(found.heartbeat_timeout, Duration::from_millis(1500));
    assert_eq!(meets(environment), "at ::1 port 80");
}

#[test]
fn the_address_is_found_apart_from_the_rank() {
    for launcher in [PLAIN, OPEN_MPI, MPICH, SLURM] {
        assert_eq!(meets(&format!("{launcher} {MASTER}")), "at node1 port 1234");
        assert_eq!(meets(&format!("{launcher} {MASTER} ALLHANDS_FILE=/a")), "through the file /a");
    }
    let agent = format!("{PLAIN} {MASTER} TORCHELASTIC_USE_AGENT_STORE=True");
    assert_eq!(meets(&agent), "through torchrun's store at node1 port 1234");
}

#[test]
fn slurm_meets_on_the_first_host_of_the_step() {
    assert_eq!(meets(SLURM), "at gpu07 port 20911");
    assert_eq!(meets(&format!("{SLURM} MASTER_PORT=0")), "at gpu07 port 20911");
    assert_eq!(meets(&format!("{SLURM} MASTER_PORT=80")), "at gpu07 port 80");
    assert_eq!(meets(&format!("{SLURM} RANK=5 WORLD_SIZE=6")), "at gpu07 port 20911");
    assert_eq!(meets(&format!("{SLURM} PMI_RANK=5 PMI_SIZE=6")), "at gpu07 port 20911");
}

#[test]
fn a_known_job_on_one_host_needs_no_port() {
    for environment in [
        format!("{RUN} {MASTER}"),
        format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4 MASTER_ADDR=a MASTER_PORT=0"),
        format!("{SLURM} SLURM_STEP_NUM_NODES=1"),
        format!("{PLAIN} MASTER_ADDR=127.0.0.1 MASTER_PORT=0 ALLHANDS_JOB=mine"),
    ] {
        assert_eq!(meets(&environment), LOCAL, "{environment}");
    }
    assert_eq!(settings(&format!("{RUN} ALLHANDS_JOB=mine")).job, "mine/abc");
}

#[test]
fn the_users_token_wins_over_the_launchers() {
    assert_eq!(settings(RUN).token.unwrap(), b"key");
    assert_eq!(settings(&format!("{RUN} ALLHANDS_TOKEN=mine")).token.unwrap(), b"mine");
}

#[test]
fn explicit_rank_size_and_place_shut_launchers_out_but_not_tuning() {
    let place = Some(Place::Address { host: "a".to_owned(), port: 1 });
    let explicit = Explicit { rank: Some(0), size: Some(2), place, ..Explicit::default() };
    let found =
        resolve_in(explicit, &format!("{RUN} RANK=x MASTER_PORT=x ALLHANDS_TIMEOUT=7")).0.unwrap();
    assert_eq!((found.rank, found.one_host, found.token, &*found.job), (0, false, None, "default"));
    assert_eq!(found.timeout, Some(Duration::from_secs(7)));
}
