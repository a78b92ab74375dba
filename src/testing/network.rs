//! Several hosts on one machine, as network namespaces.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use super::replay;

/// Hosts joined by a switch, cut off from every real network.
///
/// It needs `ip`, `unshare` and `nsenter`, and root or user namespaces. Nothing of it outlives
/// the test's process.
#[derive(Clone)]
pub struct Network {
    /// The switch, then each host. Empty in a rank's process, which is already inside one.
    namespaces: Arc<Vec<Namespace>>,
}

/// A process that holds a namespace open until its input ends.
struct Namespace(Child);

impl Network {
    /// Makes `hosts` hosts, at most 250. Each has `lo` and `eth0`.
    pub fn new(hosts: usize) -> io::Result<Self> {
        let mut namespaces = Vec::new();
        let made =
            replay::shared(|| build(hosts, &mut namespaces).map_err(|error| error.to_string()));
        made.map_err(|error| io::Error::other(format!("cannot make network namespaces: {error}")))?;
        Ok(Self { namespaces: Arc::new(namespaces) })
    }

    /// The IPv4 address of a host.
    pub fn address(host: usize) -> String {
        format!("10.77.0.{}", host + 1)
    }

    /// The IPv6 address of a host.
    pub fn address_v6(host: usize) -> String {
        format!("fd77::{}", host + 1)
    }

    /// A command that runs `program` on a host.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        self.namespaces[host + 1].command(program)
    }

    /// Silently drops all traffic to and from a host, whose own interface stays up.
    pub fn cut(&self, host: usize) -> io::Result<()> {
        self.namespaces[0].ip(&format!("link set port{host} nomaster"))
    }

    /// The words to put before a command line to run it on a host.
    pub(super) fn wrapper(&self, host: usize) -> Vec<String> {
        self.namespaces.get(host + 1).map(Namespace::wrapper).unwrap_or_default()
    }
}

fn build(hosts: usize, namespaces: &mut Vec<Namespace>) -> io::Result<()> {
    let mut unshare = Command::new("unshare");
    unshare.args((!is_root()).then_some("--map-root-user"));
    namespaces.push(Namespace::hold(unshare)?);
    namespaces[0].ip("link add switch up type bridge")?;
    for host in 0..hosts {
        let switch = &namespaces[0];
        let inside = Namespace::hold(switch.command("unshare"))?;
        let (pid, v4, v6) = (inside.0.id(), Network::address(host), Network::address_v6(host));
        switch.ip(&format!(
            "link add port{host} up master switch type veth peer name eth0 netns {pid}"
        ))?;
        inside.ip(&format!(
            "link set lo up\nlink set eth0 up\naddress add {v4}/24 dev eth0\naddress add {v6}/64 dev eth0 nodad"
        ))?;
        namespaces.push(inside);
    }
    Ok(())
}

impl Namespace {
    fn hold(mut unshare: Command) -> io::Result<Self> {
        unshare.args(["--net", "sh", "-c", "echo; read -r _"]);
        unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = unshare.spawn()?;
        // Until it speaks, its namespace is still this machine's, which must not be touched.
        if child.stdout.as_mut().is_some_and(|ready| ready.read_exact(&mut [0]).is_ok()) {
            return Ok(Self(child));
        }
        Err(complaint(&child.wait_with_output()?.stderr))
    }

    fn wrapper(&self) -> Vec<String> {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        let words = format!("nsenter --target {} --net {user} --", self.0.id());
        words.split_whitespace().map(str::to_owned).collect()
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let wrapper = self.wrapper();
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).arg(program);
        command
    }

    /// Runs `ip` on each line.
    fn ip(&self, lines: &str) -> io::Result<()> {
        let script = r#"echo "$0" | PATH=$PATH:/usr/sbin:/sbin ip -batch -"#;
        let output = self.command("sh").args(["-c", script, lines]).output()?;
        if output.status.success() { Ok(()) } else { Err(complaint(&output.stderr)) }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn complaint(stderr: &[u8]) -> io::Error {
    io::Error::other(String::from_utf8_lossy(stderr).trim().to_owned())
}
