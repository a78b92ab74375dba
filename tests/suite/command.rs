//! Ways to run the `allhands` command, for the tests of it and of other launchers.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");

/// `allhands` with arguments that are parted by spaces.
pub fn allhands(arguments: &str) -> Command {
    let mut command = Command::new(ALLHANDS);
    command.args(arguments.split_whitespace());
    command
}

/// `allhands run` on a shell script.
pub fn run_script(options: &str, script: &str) -> Command {
    let mut command = allhands(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// A process that is killed when dropped. No wait on it is endless.
pub struct Running {
    child: Child,
    outputs: [File; 2],
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub fn start(command: &mut Command) -> Running {
    let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [stdout, stderr] = outputs.each_ref().map(|file| Stdio::from(file.try_clone().unwrap()));
    let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
    Running { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), outputs }
}

pub fn finish(command: &mut Command) -> Finished {
    start(command).finish()
}

/// Polls until `check` gives a value, or gives up as on a hang.
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(180) {
        if let Some(value) = check() {
            return Some(value);
        }
        thread::sleep(Duration::from_millis(10));
    }
    None
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until it has printed `count` lines, and gives them.
    pub fn lines(&self, count: usize) -> Vec<String> {
        let printed = || Some(self.output(0)).filter(|text| text.matches('\n').count() >= count);
        let text = eventually(printed).unwrap_or_else(|| self.hung());
        text.lines().map(str::to_owned).collect()
    }

    pub fn finish(mut self) -> Finished {
        let status = eventually(|| self.child.try_wait().unwrap()).unwrap_or_else(|| self.hung());
        Finished { status, stdout: self.output(0), stderr: self.output(1) }
    }

    fn output(&self, stream: usize) -> String {
        let file = &self.outputs[stream];
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn hung(&self) -> ! {
        panic!("it hung after printing:\n{}\n{}", self.output(0), self.output(1))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("{}{}", self.output(0), self.output(1));
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn exited(&self, code: i32) -> &Self {
        assert_eq!(self.status.code(), Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Either stream has `text`, however the words are spaced.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        let words: Vec<_> = all.split_whitespace().collect();
        assert!(words.join(" ").contains(text), "expected {text:?} in:\n{all}");
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
