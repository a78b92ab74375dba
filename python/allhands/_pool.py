"""A persistent set of worker processes, one for each device, that one object can own."""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import cloudpickle

from ._native import Error

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
R = TypeVar("R")

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5.0


@dataclass
class Worker:
    """What a function that runs in a `Pool` gets first."""

    rank: int
    size: int
    device: "torch.device"
    state: dict[str, Any] = field(default_factory=dict)
    """Lasts from one `run` to the next: the place for a model and its optimizer."""


class Pool:
    """One process for each of `devices`, all in one default process group.

    The owner is not a rank, and needs no launcher and no port. The workers end when the pool is
    closed or collected, when one of them fails, and when the owner dies.

        with allhands.Pool(["cuda:0", "cuda:1"]) as pool:
            losses = pool.run(train_one_round, data)
    """

    def __init__(self, devices: "Sequence[str | torch.device]") -> None:
        if isinstance(devices, str) or not devices:
            raise ValueError(f'a pool takes a list of devices, such as ["cuda:0"], not {devices!r}')
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._pipes)
        shared = _shared_variables(len(devices))
        try:
            for rank, device in enumerate(devices):
                self._start(rank, str(device), shared)
        except BaseException:
            self.close()
            raise
        self._round(None)

    def run(
        self, work: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Calls `work(worker, ...)` on every worker, and returns the results in order of rank.

        If a worker raises or dies, the pool closes, and an `Error` carries the first cause.
        """
        if not self._close.alive:
            raise Error("the pool is closed")
        return self._round(cloudpickle.dumps((work, args, kwargs)))

    def close(self) -> None:
        """Ends the workers, within a few seconds whatever they are doing."""
        self._close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, rank: int, device: str, shared: dict[str, str]) -> None:
        ours, theirs = Pipe()
        self._pipes.append(ours)
        ranks = dict.fromkeys(["ALLHANDS_RANK", "RANK", "LOCAL_RANK"], str(rank))
        arguments = [str(theirs.fileno()), str(os.getpid()), device]
        with theirs:
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", "allhands._worker", *arguments],
                    env=shared | ranks,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            )

    def _round(self, request: bytes | None) -> list[Any]:
        try:
            for pipe in self._pipes if request is not None else []:
                # A dead worker is reported below.
                with contextlib.suppress(ConnectionError):
                    pipe.send_bytes(request or b"")
            return self._collect()
        except BaseException:
            for process in self._processes:
                process.terminate()
            self.close()
            raise

    def _collect(self) -> list[Any]:
        results: dict[int, Any] = {}
        while len(results) < len(self._pipes):
            waiting = [rank for rank in range(len(self._pipes)) if rank not in results]
            # A worker's forked children keep its pipe open, so its exit is polled for as well.
            wait([self._pipes[rank] for rank in waiting], _POLL_SECONDS)
            failures = []
            for rank in waiting:
                reply = self._reply(rank)
                if reply is None:
                    continue
                if reply[0]:
                    results[rank] = reply[1]
                else:
                    failures.append(reply[1])
            if failures:
                raise Error("\n".join(failures))
        return [results[rank] for rank in sorted(results)]

    def _reply(self, rank: int) -> tuple[bool, Any] | None:
        """Whether the worker succeeded, with its result or what went wrong. None if it is busy."""
        pipe, process = self._pipes[rank], self._processes[rank]
        running = process.poll() is None
        if pipe.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                reply: tuple[bool, Any] = pickle.loads(pipe.recv_bytes())
                return reply
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        elif running:
            return None
        code = process.returncode
        how = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return False, f"rank {rank} (pid {process.pid}) died: {how}"


def _shared_variables(size: int) -> dict[str, str]:
    """What `allhands run` would set, in place of whatever launched the owner."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("ALLHANDS_FILE", "MASTER_ADDR", "MASTER_PORT")
    }
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    return {
        "OMP_NUM_THREADS": str(threads),
        **inherited,
        **dict.fromkeys(["ALLHANDS_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        "ALLHANDS_RUN_ID": secrets.token_hex(16),
        "ALLHANDS_RUN_SECRET": secrets.token_hex(32),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }


def _stop(owner: int, processes: "list[subprocess.Popen[bytes]]", pipes: list[Connection]) -> None:
    if os.getpid() != owner:
        return
    for pipe in pipes:
        # The owner's forked children may hold the pipe too, so closing it would not be heard.
        with pipe, contextlib.suppress(OSError):
            os.set_blocking(pipe.fileno(), False)
            pipe.send_bytes(b"")
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
