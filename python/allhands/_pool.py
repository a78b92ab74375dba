"""A persistent set of worker processes, one for each device, that one object can own."""

import contextlib
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import cloudpickle

from ._line import Line, wait
from ._native import Error, heartbeat_timeout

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
        self._patience = heartbeat_timeout()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Line] = []
        self._close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._lines)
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

        If a worker raises, dies or freezes, the pool closes and an `Error` has the first cause.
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
        ours, theirs = socket.socketpair()
        self._lines.append(Line(ours))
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
            if request is not None:
                for line in self._lines:
                    line.post(request)
            return self._collect()
        except BaseException:
            for process in self._processes:
                process.terminate()
            self.close()
            raise

    def _collect(self) -> list[Any]:
        results: dict[int, Any] = {}
        stopped_for = [0.0] * len(self._processes)
        while True:
            failures = []
            # A worker that has its result in still reports a peer that has frozen.
            for rank in range(len(self._lines)):
                while (reply := self._reply(rank)) is not None:
                    if not reply[0]:
                        failures.append(reply[1])
                        break
                    results[rank] = reply[1]
            if failures:
                raise Error("\n".join(failures))
            if len(results) == len(self._lines):
                return [results[rank] for rank in sorted(results)]
            # A worker's forked children keep its line open, so its exit is polled for as well.
            before = time.monotonic()
            wait(self._lines, _POLL_SECONDS)
            # Any longer, and the owner was suspended too.
            self._count_stops(stopped_for, min(time.monotonic() - before, 2 * _POLL_SECONDS))

    def _count_stops(self, stopped_for: list[float], seconds: float) -> None:
        """Fails for a worker that stays stopped, in case no peer is running that would say so."""
        for rank, process in enumerate(self._processes):
            stopped_for[rank] = stopped_for[rank] + seconds if _is_stopped(process) else 0.0
            if stopped_for[rank] > self._patience:
                raise Error(
                    f"rank {rank} (pid {process.pid}) has been frozen for {self._patience:g} s"
                )

    def _reply(self, rank: int) -> tuple[bool, Any] | None:
        """Whether the worker succeeded, with its result or what went wrong. None if it is busy."""
        line, process = self._lines[rank], self._processes[rank]
        running = process.poll() is None
        line.step()
        if (message := line.take()) is not None:
            reply: tuple[bool, Any] = pickle.loads(message)
            return reply
        if running and not line.hung_up:
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        code = process.returncode
        how = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return False, f"rank {rank} (pid {process.pid}) died: {how}"


def _is_stopped(process: "subprocess.Popen[bytes]") -> bool:
    try:
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def _shared_variables(size: int) -> dict[str, str]:
    """What `allhands run` would set, in place of whatever launched the owner."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("ALLHANDS_FILE", "ALLHANDS_RUN_SOCKET", "MASTER_ADDR", "MASTER_PORT")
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


def _stop(owner: int, processes: "list[subprocess.Popen[bytes]]", lines: list[Line]) -> None:
    if os.getpid() != owner:
        return
    for line in lines:
        # The owner's forked children may hold the line too, so closing it would not be heard.
        with line.socket:
            line.post(b"")
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
