"""Joining the world of ranks, and stepping out of it."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ._backend import backend_of, last_store, live_groups
from ._native import Error, Group
from ._register import NAME, register

P = ParamSpec("P")
R = TypeVar("R")

# The variables that `init` added, which the next `init` must not take for a launcher's.
_exported: list[str] = []
# For each `solo` that this rank is inside, the size of the world that it hides, or 0.
_hidden: list[int] = []


def init(timeout: timedelta | None = None) -> None:
    """Makes allhands torch's default process group, unless it already is.

    It works under `allhands run`, torchrun, mpirun and srun, and alone as a world of one. It also
    sets `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and `LOCAL_WORLD_SIZE` where the launcher did not,
    since frameworks read those. `timeout` is the deadline of each call.
    """
    if dist.is_initialized():
        backend_of(None)
        return
    if _hidden:
        _init_alone()
        return
    register()
    # It may hold MASTER_PORT.
    last_store.clear()
    while _exported:
        os.environ.pop(_exported.pop(), None)
    group = Group.from_env(None if timeout is None else timeout.total_seconds())
    try:
        store = _open_store(group)
        if group.size > 1:
            _export(group)
        dist.init_process_group(
            NAME, store=store, rank=group.rank, world_size=group.size, timeout=timeout
        )
    finally:
        group.destroy()


def _open_store(group: Group) -> dist.Store:
    """torch needs a store for `new_group`. Rank 0 serves one on any port, and tells the others."""
    if group.size == 1:
        return dist.HashStore()
    one_host = group.local_size == group.size
    if group.rank == 0:
        anywhere = not one_host and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("127.0.0.1" if one_host else "", 0),
            family=socket.AF_INET6 if anywhere else socket.AF_INET,
            dualstack_ipv6=anywhere,
        )
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        group.share_port(port)
        return store
    host = "127.0.0.1" if one_host else _master_address() or group.host(0)
    return dist.TCPStore(str(host), group.share_port(0), is_master=False)


def _master_address() -> str:
    """Without the quotes and IPv6 brackets that the crate accepts and torch does not."""
    return os.environ.get("MASTER_ADDR", "").strip("\ufeff \t\r\n\"'[]")


def _export(group: Group) -> None:
    values = {
        "RANK": str(group.rank),
        "WORLD_SIZE": str(group.size),
        "LOCAL_RANK": str(group.local_rank),
        "LOCAL_WORLD_SIZE": str(group.local_size),
    }
    if not torch.accelerator.is_available():
        # Without this, Accelerate silently trains a separate model on each rank.
        values["ACCELERATE_USE_CPU"] = "true"
    _exported.extend(name for name in values if name not in os.environ)
    os.environ.update({name: values[name] for name in _exported})


@contextmanager
def solo() -> Iterator[None]:
    """Inside, this rank is a world of one, whether the others are waiting or gone.

    The default process group has only this rank, and `RANK` and `WORLD_SIZE` say so. Ranks that
    wait for this one meanwhile, in a barrier for instance, sleep with no deadline. Objects made
    outside, such as a Lightning `Trainer` or a DDP wrapper, still belong to the full world.
    """
    with ExitStack() as stack:
        stack.enter_context(_variables({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}))
        for group in live_groups():
            # Nobody is waiting in a group that has failed.
            with suppress(Error):
                stack.callback(group.enter_alone().close)
        stack.enter_context(_world_of_one())
        yield


def solo_hides_ranks() -> bool:
    return any(size > 1 for size in _hidden)


def _init_alone() -> None:
    register()
    hook = sys.excepthook
    dist.init_process_group(NAME, store=dist.HashStore(), rank=0, world_size=1)
    # That call wrapped it, to put one more "[rank0]:" before each line of a traceback.
    sys.excepthook = hook


@contextmanager
def _world_of_one() -> Iterator[None]:
    world, groups, count = dist.group.WORLD, set(c10d._world.pg_map), c10d._world.group_count
    _hidden.append(0 if world is None else world.size())
    c10d._update_default_pg(None)
    try:
        _init_alone()
        yield
    finally:
        _hidden.pop()
        # A destroy_process_group() inside has destroyed the outer groups too.
        if world in c10d._world.pg_map:
            c10d._update_default_pg(world)
            for group in set(c10d._world.pg_map) - groups:
                dist.destroy_process_group(group)
            # Groups are named by this count, so it must stay the same on all ranks.
            c10d._world.group_count = count
        elif dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def main_first(work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Runs `work` on rank 0 and then on the others: one downloads, and the rest find the file.

    The others sleep with no deadline. If rank 0 raises, they raise an `Error` with its message.
    """
    return backend_of(None).native.main_first(False, lambda: work(*args, **kwargs))


def local_main_first(work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Like `main_first`, with one rank of each host going first: for disks that are not shared."""
    return backend_of(None).native.main_first(True, lambda: work(*args, **kwargs))
