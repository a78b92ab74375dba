//! Passes the ranks' output on in whole lines.
//!
//! It has a thread of its own, so that a reader who stops reading cannot stop the supervision.

use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::deadline::Deadline;
use crate::error::{Context, Result};
use crate::sys::timespec;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 16 << 20;
/// How long a prompt or a progress bar waits for the end of its line.
const PATIENCE: Duration = Duration::from_millis(100);
/// How long the ranks' own children, such as a `tee`, get to finish writing.
const STRAGGLERS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Out,
    Err,
}

struct Source {
    rank: usize,
    stream: Stream,
    pipe: Option<PipeReader>,
    unsent: Vec<u8>,
    /// When an unfinished line is shown anyway.
    due: Option<Deadline>,
    /// Its unfinished line was ended to make way for another's.
    was_cut: bool,
}

pub(super) struct Relay {
    sources: Vec<Source>,
    tag: bool,
    capture: bool,
    /// The source whose unfinished line was written last.
    open_line: Option<usize>,
    error: Option<io::Error>,
}

pub(super) struct Running {
    done: Receiver<Relay>,
    /// Dropped to say that nothing more will be written.
    more: PipeWriter,
}

impl Relay {
    /// With `capture`, standard output is kept instead of shown.
    pub(super) fn new(tag: bool, capture: bool) -> Self {
        Self { sources: Vec::new(), tag, capture, open_line: None, error: None }
    }

    pub(super) fn connect(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        let mut pipe = |stream| {
            let (pipe, writer) = io::pipe()?;
            self.sources.push(Source {
                rank,
                stream,
                pipe: Some(pipe),
                unsent: Vec::new(),
                due: None,
                was_cut: false,
            });
            io::Result::Ok(writer)
        };
        command.stdout(pipe(Stream::Out)?).stderr(pipe(Stream::Err)?);
        Ok(())
    }

    pub(super) fn start(mut self) -> io::Result<Running> {
        let (sender, done) = mpsc::channel();
        let (ending, more) = io::pipe()?;
        thread::Builder::new().name("allhands-output".to_owned()).spawn(move || {
            self.run(&ending);
            let _ = sender.send(self);
        })?;
        Ok(Running { done, more })
    }

    fn run(&mut self, ending: &PipeReader) {
        let mut buffer = vec![0; 1 << 20];
        while self.sources.iter().any(|source| source.pipe.is_some()) {
            let (ready, is_last) = self.wait(ending);
            for index in ready {
                self.read(index, &mut buffer);
            }
            for index in 0..self.sources.len() {
                if is_last {
                    self.close(index);
                } else if self.sources[index].due.is_some_and(Deadline::has_passed) {
                    self.send(index, self.sources[index].unsent.len());
                }
            }
        }
    }

    /// The sources that can be read, and whether this is the last round. One read empties a pipe.
    fn wait(&self, ending: &PipeReader) -> (Vec<usize>, bool) {
        let open = self.sources.iter().enumerate();
        let (indices, pipes): (Vec<_>, Vec<_>) =
            open.filter_map(|(index, source)| Some((index, source.pipe.as_ref()?))).unzip();
        let mut fds: Vec<_> = [ending]
            .into_iter()
            .chain(pipes)
            .map(|pipe| PollFd::new(pipe, PollFlags::IN))
            .collect();
        let due = self.sources.iter().filter_map(|source| Some(source.due?.remaining())).min();
        let _ = poll(&mut fds, due.map(timespec).as_ref());
        let ready = indices.into_iter().zip(&fds[1..]).filter(|(_, fd)| !fd.revents().is_empty());
        (ready.map(|(index, _)| index).collect(), !fds[0].revents().is_empty())
    }

    fn read(&mut self, index: usize, buffer: &mut [u8]) {
        let source = &mut self.sources[index];
        let Some(Ok(length @ 1..)) = source.pipe.as_mut().map(|pipe| pipe.read(buffer)) else {
            return self.close(index);
        };
        let (new, old) = (&buffer[..length], source.unsent.len());
        source.unsent.extend_from_slice(new);
        if self.capture && source.stream == Stream::Out {
            return;
        }
        let line_end = new.iter().rposition(|&byte| byte == b'\n').map(|at| at + 1);
        if let Some(end) = line_end {
            self.send(index, old + end);
        } else if source.unsent.len() > MAX_LINE {
            self.send(index, old + length);
        }
        // Only rank 0 has the input, so only its unfinished lines can be prompts.
        let source = &mut self.sources[index];
        let is_prompt =
            || source.rank == 0 && io::stdin().is_terminal() && io::stdout().is_terminal();
        let is_progress = new[line_end.unwrap_or(0)..].contains(&b'\r');
        if !source.unsent.is_empty() && source.due.is_none() && (is_progress || is_prompt()) {
            source.due = Some(Deadline::after(PATIENCE));
        }
    }

    fn close(&mut self, index: usize) {
        let source = &mut self.sources[index];
        source.pipe = None;
        let is_kept = self.capture && source.stream == Stream::Out;
        if !is_kept && (!source.unsent.is_empty() || self.open_line == Some(index)) {
            source.unsent.push(b'\n');
            self.send(index, self.sources[index].unsent.len());
        }
    }

    /// Writes the first `length` unsent bytes of a source.
    fn send(&mut self, index: usize, length: usize) {
        let open_line = self.open_line.take();
        if let Some(other) = open_line.filter(|&other| other != index) {
            self.write(self.sources[other].stream, b"\n");
            self.sources[other].was_cut = true;
        }
        let source = &mut self.sources[index];
        source.due = None;
        let rest = source.unsent.split_off(length);
        let mut text = mem::replace(&mut source.unsent, rest);
        if mem::take(&mut source.was_cut) && text.starts_with(b"\n") {
            text.remove(0);
        }
        if self.tag {
            text = tagged(&text, source.rank, open_line == Some(index));
        }
        self.open_line = text.last().is_some_and(|&byte| byte != b'\n').then_some(index);
        self.write(self.sources[index].stream, &text);
    }

    fn write(&mut self, stream: Stream, text: &[u8]) {
        let written = match stream {
            Stream::Out => write_all(io::stdout().as_fd(), text),
            Stream::Err => write_all(io::stderr().as_fd(), text),
        };
        if let Err(error) = written {
            // The ranks now meet a closed pipe, as they would have without a launcher between.
            for source in self.sources.iter_mut().filter(|source| source.stream == stream) {
                (source.pipe, source.due) = (None, None);
            }
            if error != Errno::PIPE {
                self.error.get_or_insert(error.into());
            }
        }
    }
}

impl Running {
    /// Passes on the rest once the ranks have exited, and gives back what was captured.
    /// `kill_writers` ends whatever else still holds the pipes.
    pub(super) fn finish(self, kill_writers: impl FnOnce()) -> Result<Vec<String>> {
        let early = self.done.recv_timeout(STRAGGLERS);
        kill_writers();
        drop(self.more);
        let relay = early.or_else(|_| self.done.recv()).map_err(io::Error::other);
        let kept = relay.and_then(|relay| relay.error.map_or(Ok(relay.sources), Err));
        let kept = kept.context("write the ranks' output")?.into_iter();
        let outputs = kept.filter(|source| source.stream == Stream::Out);
        Ok(outputs.map(|source| String::from_utf8_lossy(&source.unsent).into_owned()).collect())
    }
}

fn tagged(text: &[u8], rank: usize, continues_line: bool) -> Vec<u8> {
    let tag = format!("[rank {rank}] ");
    let mut tagged = Vec::with_capacity(text.len() + tag.len());
    for (index, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
        if index > 0 || !continues_line {
            tagged.extend_from_slice(tag.as_bytes());
        }
        tagged.extend_from_slice(line);
    }
    tagged
}

/// Unlike `std`'s, this survives a descriptor that another program has made non-blocking.
fn write_all(fd: BorrowedFd<'_>, mut text: &[u8]) -> Result<(), Errno> {
    while !text.is_empty() {
        match rustix::io::write(fd, text) {
            Ok(length) => text = &text[length..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
