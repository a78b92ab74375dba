//! The threads that run non-blocking calls. Each serves one queue in order, and starts on first use.

use std::cell::Cell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam::channel::{self, Sender};

use crate::error::{Context, Error, Result};
use crate::rendezvous::Lane;
use crate::sys::lock;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Queue {
    /// Served by the progress thread.
    Collectives,
    Messages(usize, Lane),
}

thread_local! {
    /// The address of the [`Background`] whose progress thread this is.
    static SERVING: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(super) struct Background {
    workers: Mutex<Workers>,
    collectives: AtomicUsize,
    /// Jobs of all queues, and blocking sends and receives.
    calls: AtomicUsize,
    /// Held from a message's taking its turn until it is queued, so that the two orders agree.
    pub(super) reserving: Mutex<()>,
    /// The first error of a job that nobody waited for.
    pub(super) unheard: Mutex<Option<Error>>,
}

#[derive(Default)]
struct Workers {
    by_queue: HashMap<Queue, (Sender<Job>, JoinHandle<()>)>,
    stopped: bool,
}

/// Counts as a call in flight until it is dropped.
pub(super) struct Busy<'a>(&'a AtomicUsize);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

impl Background {
    /// The job must call [`Self::job_has_run`] and then [`Self::job_has_ended`].
    pub(super) fn submit(&self, queue: Queue, job: Job) -> Result<()> {
        if queue == Queue::Collectives && self.is_serving() {
            // Its place in the order is here, inside the job that started it and may wait for it.
            self.count_job(queue);
            job();
            return Ok(());
        }
        let mut workers = lock(&self.workers);
        if workers.stopped {
            return Err(Error::Destroyed);
        }
        let (jobs, _) = match workers.by_queue.entry(queue) {
            Entry::Occupied(worker) => worker.into_mut(),
            Entry::Vacant(vacancy) => {
                let (jobs, inbox) = channel::unbounded::<Job>();
                let serving = if queue == Queue::Collectives { self.address() } else { 0 };
                let thread =
                    thread::Builder::new().name("allhands-work".to_owned()).spawn(move || {
                        SERVING.set(serving);
                        inbox.into_iter().for_each(|job| job());
                    });
                vacancy.insert((jobs, thread.context("start a progress thread")?))
            }
        };
        self.count_job(queue);
        jobs.send(job).map_err(|_| Error::Destroyed)
    }

    fn count_job(&self, queue: Queue) {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.collectives.fetch_add(usize::from(queue == Queue::Collectives), Ordering::Relaxed);
    }

    /// Blocking collectives may go ahead.
    pub(super) fn job_has_run(&self, queue: Queue) {
        self.collectives.fetch_sub(usize::from(queue == Queue::Collectives), Ordering::Release);
    }

    /// Its result has been handed over, so destroy may go ahead.
    pub(super) fn job_has_ended(&self) {
        drop(Busy(&self.calls));
    }

    pub(super) fn count_call(&self) -> Busy<'_> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        Busy(&self.calls)
    }

    /// Whether a collective made on this thread now would overtake ones that were started before it.
    #[inline]
    pub(super) fn is_ahead_of_caller(&self) -> bool {
        self.collectives.load(Ordering::Acquire) > 0 && !self.is_serving()
    }

    fn is_serving(&self) -> bool {
        SERVING.get() == self.address()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.calls.load(Ordering::Acquire) == 0
    }

    /// Ends the threads. If a job is stuck in the user's code, they are left to end on their own.
    pub(super) fn stop(&self) {
        let workers = std::mem::replace(
            &mut *lock(&self.workers),
            Workers { stopped: true, ..Workers::default() },
        );
        let threads: Vec<_> = workers.by_queue.into_values().map(|(_, thread)| thread).collect();
        if self.is_idle() {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}
