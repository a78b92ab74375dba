"""Fits `Collectives` into each version of torch, and takes groups apart at exit."""

import multiprocessing.util
import os
import sys
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._collectives import Collectives
from ._native import Error, Group
from ._register import NAME

# Older versions cannot subclass Backend. This method came with the names that a subclass needs.
_HAS_PYTHON_BACKENDS = hasattr(c10d.Backend, "all_gather_single_coalesced")

_live: list["_Plugged"] = []
# Outlives its group. After a destroy, a quick rank's next init would otherwise connect to the
# server that rank 0 is about to close.
last_store: list[dist.Store] = []
_cleans_up_pid: int | None = None


class _Plugged(Collectives):
    def __init__(self, group: Group) -> None:
        Collectives.__init__(self, group)
        _live.append(self)

    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        if self in _live:
            _live.remove(self)
            super().shutdown()


class Backend(_Plugged, c10d.Backend):
    """The backend of the current torch."""

    supports_coalescing = True

    def __init__(self, group: Group) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        _Plugged.__init__(self, group)


def _with_shorthands(name: str, options: type) -> Any:
    """Sends forms such as `broadcast(tensor, root)` through torch, which calls back in full."""
    full, short = getattr(Collectives, name), getattr(dist.ProcessGroup, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_full = isinstance(kwargs.get("opts", args[-1] if args else None), options)
        return (full if is_full else short)(self, *args, **kwargs)

    return method


class ProcessGroup(_Plugged, dist.ProcessGroup):  # type: ignore[misc]
    """For older versions: a process group that is its own backend."""

    supports_coalescing = False
    supports_splitting = False
    _device_types = [torch.device("cpu"), torch.device("cuda")]  # noqa: RUF012

    allgather = _with_shorthands("allgather", c10d.AllgatherOptions)
    allreduce = _with_shorthands("allreduce", c10d.AllreduceOptions)
    barrier = _with_shorthands("barrier", c10d.BarrierOptions)
    broadcast = _with_shorthands("broadcast", c10d.BroadcastOptions)

    _allgather_base: Any = Collectives.all_gather_single
    _reduce_scatter_base: Any = Collectives.reduce_scatter_single
    allgather_into_tensor_coalesced: Any = Collectives.all_gather_single_coalesced
    alltoall_base: Any = Collectives.all_to_all_single
    reduce_scatter_tensor_coalesced: Any = Collectives.reduce_scatter_single_coalesced

    def __init__(self, group: Group, name: str) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        _Plugged.__init__(self, group)
        self._name, self._description = name, ""

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(options: Any) -> Backend | ProcessGroup:
    """Forms a group through torch's store."""
    # torch always passes a timeout. Its default leaves the choice to ALLHANDS_TIMEOUT.
    chosen = options.timeout != dist.default_pg_timeout
    world = _find(dist.group.WORLD) if dist.is_initialized() else None
    if world is None:
        # A subgroup's own size says nothing of where its members are.
        everyone = dist.get_world_size() if dist.is_initialized() else options.group_size
        one_host, within = os.environ.get("LOCAL_WORLD_SIZE") == str(everyone), None
    else:
        one_host = world.native.local_size == world.native.size
        within = world.native, options.global_ranks_in_group
    timeout = options.timeout.total_seconds() if chosen else None
    rank, size = options.group_rank, options.group_size
    group = Group.through(options.store, rank, size, one_host, timeout, within)
    if not dist.is_initialized() and size > 1:
        last_store[:] = [options.store]
    _clean_up_at_exit()
    return Backend(group) if _HAS_PYTHON_BACKENDS else ProcessGroup(group, options.group_id)


def backend_of(group: dist.ProcessGroup | None, device: torch.device | None = None) -> Collectives:
    """The allhands side of `group`, or of the default group."""
    if group is None and not dist.is_initialized():
        raise Error("there is no process group yet; call allhands.init() first")
    backend = _find(group or dist.group.WORLD, device)
    if backend is None:
        raise Error(f"this needs an allhands process group, not {dist.get_backend(group)!r}")
    return backend


def _find(group: Any, device: torch.device | None = None) -> Collectives | None:
    device = device or torch.device("cpu")
    if torch.device(device.type) not in group._device_types:
        return None
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Collectives) else None


def _clean_up_at_exit() -> None:
    global _cleans_up_pid
    if _cleans_up_pid != os.getpid():
        _cleans_up_pid = os.getpid()
        # Unlike atexit, this also runs when a rank that multiprocessing forked comes to its end.
        multiprocessing.util.Finalize(None, _leave, exitpriority=0)


def _leave() -> None:
    """Destroys what is left, so that the others hear "left" or the exception, and not "died"."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is not None and not isinstance(error, SystemExit):
        for group in live_groups():
            group.abort(traceback.format_exception_only(error)[-1].strip())
    for backend in reversed(_live.copy()):
        try:
            backend.shutdown()
        except Error as failure:
            print(f"allhands: {failure}", file=sys.stderr)


def live_groups() -> list[Group]:
    return [backend.native for backend in _live]
