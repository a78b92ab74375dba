//! Processes that cannot outlive their owner.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{self, Pid, Signal};

use crate::deadline::Deadline;
use crate::sys::make_room_for_files;
use crate::sys::spawn::{await_exit, detach_from_terminal, is_still};

/// Leads the children's process group, and kills it when its input ends, which the kernel sees to
/// however the owner dies. A parent-death signal would miss the children's children. Each line
/// read is a slot and its process, in case that one leaves for a group of its own as `timeout` does.
const GUARD: &str = r#"trap '' HUP INT QUIT TERM TSTP USR1 USR2; echo
while read -r slot pid; do eval "pid$slot=$pid"; done
slot=0
while [ "$slot" -lt "$1" ]; do
    eval "pid=\$pid$slot"; [ -n "$pid" ] && kill -9 "-$pid"; slot=$((slot + 1))
done
kill -9 0"#;

/// A fixed number of slots, each for one child. Dropping it kills them and their descendants.
pub(crate) struct Children {
    guard: Child,
    slots: Vec<Option<Running>>,
}

struct Running {
    child: Child,
    waiter: Option<JoinHandle<()>>,
}

impl Children {
    pub(crate) fn new(count: usize) -> io::Result<Self> {
        make_room_for_files(count + 64);
        let guard = Command::new("/bin/sh")
            // Its command line must not match a `pkill -f allhands` that is aimed at the owner.
            .args(["-c", GUARD, "guard", &count.to_string()])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut children = Self { guard, slots: (0..count).map(|_| None).collect() };
        // Once it has spoken, it is safe from the signals that the group will get.
        if let Some(mut ready) = children.guard.stdout.take() {
            ready.read_exact(&mut [0])?;
        }
        Ok(children)
    }

    /// Starts `command` and gives its process id. Another thread calls `on_exit` when it has ended.
    pub(crate) fn start(
        &mut self,
        slot: usize,
        mut command: Command,
        on_exit: impl FnOnce() + Send + 'static,
    ) -> io::Result<u32> {
        detach_from_terminal(&mut command);
        let child = command.process_group(self.guard.id() as i32).spawn()?;
        let (id, pid) = (child.id(), Pid::from_child(&child));
        self.tell_guard(format!("{slot} {id}\n"));
        let running = self.slots[slot].insert(Running { child, waiter: None });
        let waiter = thread::Builder::new().name("allhands-child".to_owned()).stack_size(128 << 10);
        running.waiter = Some(waiter.spawn(move || {
            await_exit(pid);
            on_exit();
        })?);
        Ok(id)
    }

    /// Collects a child that has ended.
    pub(crate) fn reap(&mut self, slot: usize) -> io::Result<ExitStatus> {
        let Running { mut child, waiter } =
            self.slots[slot].take().ok_or(io::ErrorKind::NotFound)?;
        // After this its id may be reused, so it is the last chance for a group of its own.
        let _ = process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        self.tell_guard(format!("{slot}\n"));
        waiter.map(JoinHandle::join);
        child.wait()
    }

    pub(crate) fn is_running(&self, slot: usize) -> bool {
        self.slots[slot].is_some()
    }

    /// Signals one child, but not its descendants.
    pub(crate) fn signal(&self, slot: usize, signal: Signal) {
        if let Some(running) = &self.slots[slot] {
            let _ = process::kill_process(Pid::from_child(&running.child), signal);
        }
    }

    /// Waits until a child that was sent SIGSTOP has stopped. Its threads run on until the one that
    /// takes the signal is scheduled.
    pub(crate) fn await_stop(&self, slot: usize, deadline: Deadline) {
        let Some(running) = &self.slots[slot] else { return };
        while !is_still(Pid::from_child(&running.child)) && !deadline.has_passed() {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Signals every child and descendant.
    pub(crate) fn signal_all(&self, signal: Signal) {
        let children = self.slots.iter().flatten().map(|running| &running.child);
        for leader in children.chain([&self.guard]) {
            let _ = process::kill_process_group(Pid::from_child(leader), signal);
        }
    }

    fn tell_guard(&mut self, line: String) {
        if let Some(guard) = &mut self.guard.stdin {
            let _ = guard.write_all(line.as_bytes());
        }
    }

    /// Kills everything, and leaves children that are stuck in the kernel to the system.
    pub(crate) fn abandon(&mut self) {
        self.signal_all(Signal::KILL);
        self.slots.fill_with(|| None);
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        for slot in 0..self.slots.len() {
            self.signal(slot, Signal::KILL);
            let _ = self.reap(slot);
        }
        let _ = self.guard.wait();
    }
}
