//! A group of ranks.

use std::env;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use allhands::train::{Per, Shard};
use allhands::{Builder, GroupHandle, Wire};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::{Buffer, Owned, with_type};
use crate::call::{Averager, Call, GradSync};
use crate::cuda::CudaGroup;
use crate::error::{blocking, exception};
use crate::forming::Members;
use crate::interrupt::{self, Interrupt};
use crate::pending::Pending;
use crate::store::TorchStore;
use crate::{host, lock, train};

/// torch's default timeout, which is how long its users expect `new_group` to wait.
const SUBGROUP_RENDEZVOUS: Duration = Duration::from_secs(30 * 60);

/// A `timeout` is in seconds. Without one, the group's own applies.
#[pyclass(frozen, module = "allhands._native")]
pub(crate) struct Group {
    owner: Mutex<Option<allhands::Group>>,
    handle: GroupHandle,
    interrupt: Arc<Interrupt>,
}

#[pymethods]
impl Group {
    /// Joins the group that the launcher's variables describe.
    #[staticmethod]
    fn from_env(py: Python<'_>, timeout: Option<f64>) -> PyResult<Self> {
        Self::form(py, allhands::Group::builder(), timeout, None)
    }

    /// Meets through torch's store. A subgroup passes the world, with its members' ranks there.
    #[staticmethod]
    fn through(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: usize,
        size: usize,
        one_host: bool,
        timeout: Option<f64>,
        within: Option<(Py<Self>, Vec<usize>)>,
    ) -> PyResult<Self> {
        let mut builder = allhands::Group::builder().rank(rank).size(size).store(TorchStore(store));
        if one_host {
            builder = builder.interface("127.0.0.1");
        }
        let members = within.and_then(|(world, ranks)| Members::of(&world.get().handle, ranks));
        let is_chosen = env::var("ALLHANDS_RENDEZVOUS_TIMEOUT").is_ok_and(|s| !s.trim().is_empty());
        if members.is_some() && !is_chosen {
            builder = builder.rendezvous_timeout(SUBGROUP_RENDEZVOUS);
        }
        Self::form(py, builder, timeout, members)
    }

    #[getter]
    fn rank(&self) -> usize {
        self.handle.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.handle.size()
    }

    #[getter]
    fn local_rank(&self) -> usize {
        self.handle.local_rank()
    }

    #[getter]
    fn local_size(&self) -> usize {
        self.handle.local_size()
    }

    fn host(&self, rank: usize) -> Option<String> {
        self.handle.peer(rank).map(|peer| peer.host)
    }

    /// Gives every rank the port that rank 0 passes.
    fn share_port(&self, py: Python<'_>, port: u16) -> PyResult<u16> {
        let mut port = [port];
        self.blocking(py, |group| group.broadcast(&mut port, 0))?;
        Ok(port[0])
    }

    /// Runs host calls on this thread.
    fn run(&self, py: Python<'_>, calls: Vec<Call>, timeout: Option<f64>) -> PyResult<()> {
        let timed = self.timed(timeout)?;
        self.blocking(py, |group| {
            let group = timed.as_deref().unwrap_or(group);
            host::check(group, &calls)?;
            // SAFETY: they were just checked.
            unsafe { host::run(group, &calls) }
        })
    }

    /// Runs host calls on the progress thread.
    fn start(&self, py: Python<'_>, calls: Vec<Call>, timeout: Option<f64>) -> PyResult<Pending> {
        let group = self.for_background(py, timeout)?;
        host::check(&group, &calls).map_err(exception)?;
        // SAFETY: they were just checked.
        let pending = group.start(calls, |group, calls| unsafe { host::run(group, calls) });
        pending.map(Pending::new).map_err(exception)
    }

    fn start_transfer(
        &self,
        py: Python<'_>,
        sending: bool,
        data: Buffer,
        peer: usize,
        timeout: Option<f64>,
    ) -> PyResult<Pending> {
        let group = self.for_background(py, timeout)?;
        with_type!(data.dtype, T => {
            let data = Owned::<T>::new(data).map_err(PyValueError::new_err)?;
            let pending =
                if sending { group.start_send(data, peer) } else { group.start_recv(data, peer) };
            pending.map(Pending::new).map_err(exception)
        })
    }

    fn grad_sync(&self, py: Python<'_>, lengths: Vec<usize>) -> PyResult<GradSync> {
        let sync =
            self.blocking(py, |group| allhands::GradSync::new(group, &lengths, Wire::F16))?;
        Ok(GradSync { averager: Averager::Host(Arc::new(Mutex::new(sync))), lengths })
    }

    fn attach_cuda(&self, py: Python<'_>, ordinal: usize) -> PyResult<CudaGroup> {
        let cuda = self.blocking(py, |group| group.attach_cuda(ordinal))?;
        Ok(CudaGroup::new(cuda, Arc::clone(&self.interrupt)))
    }

    /// Calls `work` on the main rank, or on one for each host, and then on the others.
    fn main_first(&self, py: Python<'_>, per_host: bool, work: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let per = if per_host { Per::Host } else { Per::Job };
        let mut raised = None;
        let result = self.blocking(py, |group| {
            group.main_first(per, || {
                Python::attach(|py| {
                    work.call0(py).map_err(|error| raised.insert(error).to_string())
                })
            })
        });
        raised.map_or(result, Err)
    }

    /// Declares that this rank works alone, so that the others wait with no deadline.
    fn enter_alone(&self, py: Python<'_>) -> PyResult<Section> {
        Ok(Section(Some(self.blocking(py, allhands::Group::enter_alone)?)))
    }

    /// This rank's rows of a dataset.
    fn shard_rows(&self, total: usize) -> Vec<usize> {
        Shard::new(&self.handle, total).rows().to_vec()
    }

    /// For each row of the dataset, where its result lies among all ranks' results end to end.
    fn shard_places(&self, py: Python<'_>, total: usize, results: usize) -> PyResult<Vec<usize>> {
        self.blocking(py, |group| train::places(group, &Shard::new(group, total), results))
    }

    /// Each metric's mean over the rows of all ranks.
    fn means(&self, py: Python<'_>, metrics: &train::Metrics) -> PyResult<Vec<(String, f64)>> {
        let merged = self.blocking(py, |group| metrics.0.merged(group))?;
        Ok(merged.means().map(|(name, mean)| (name.to_owned(), mean)).collect())
    }

    /// The exception for a collective with bad arguments. The group counts it as a call.
    fn reject(&self, message: String) -> PyErr {
        exception(self.handle.reject(message))
    }

    /// Raises if the group has failed.
    fn check(&self) -> PyResult<()> {
        self.handle.check().map_err(exception)
    }

    fn abort(&self, reason: String) {
        self.handle.abort_handle().abort(reason);
    }

    fn destroy(&self, py: Python<'_>) -> PyResult<()> {
        let owner = lock(&self.owner).take();
        blocking(py, || owner.map_or(Ok(()), allhands::Group::destroy))
    }
}

impl Group {
    fn form(
        py: Python<'_>,
        mut builder: Builder,
        timeout: Option<f64>,
        members: Option<Members>,
    ) -> PyResult<Self> {
        if let Some(timeout) = timeout.map(duration).transpose()? {
            builder = builder.timeout(Some(timeout)).rendezvous_timeout(timeout);
        }
        let interrupt = Arc::new(Interrupt::default());
        interrupt.begin_call();
        // They matter only until the group has formed, so the group holds them weakly.
        let members = members.map(Arc::new);
        let watched = members.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let requests = Arc::clone(&interrupt);
        let builder = builder.interrupt(move || {
            requests.is_requested() || watched.upgrade().is_some_and(|all| all.obstacle().is_some())
        });
        let owner = blocking(py, || builder.build())
            .map_err(|error| members.and_then(|all| all.obstacle()).unwrap_or(error))?;
        Ok(Self { handle: owner.handle(), owner: Mutex::new(Some(owner)), interrupt })
    }

    fn blocking<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&allhands::Group) -> allhands::Result<T> + Send,
    ) -> PyResult<T> {
        self.interrupt.begin_call();
        blocking(py, || call(&self.handle))
    }

    fn for_background(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<GroupHandle> {
        interrupt::count_presses(py)?;
        self.interrupt.begin_call();
        Ok(self.timed(timeout)?.unwrap_or_else(|| self.handle.clone()))
    }

    fn timed(&self, timeout: Option<f64>) -> PyResult<Option<GroupHandle>> {
        timeout.map(|seconds| Ok(self.handle.with_timeout(Some(duration(seconds)?)))).transpose()
    }
}

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("a timeout cannot be {seconds} s")))
}

#[pyclass(module = "allhands._native")]
pub(crate) struct Section(Option<allhands::Section>);

#[pymethods]
impl Section {
    fn close(&mut self) {
        self.0 = None;
    }
}
