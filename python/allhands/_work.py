"""Calls in flight, as torch's `Work` and futures."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ._native import Error, Group, Pending

_POLL_SECONDS = 0.001


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Work(dist.Work):
    """Done when all its parts are. `finish` then runs once, on whichever thread waits first."""

    def __init__(
        self,
        parts: Sequence["Pending | Work"],
        result: Any,
        device: torch.device,
        complete: Callable[["Work", torch.futures.Future[None]], None],
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._parts = parts
        self._result = result
        self._device = device
        self._complete = complete
        self._finish = finish
        self._lock = threading.Lock()
        self._settled = False
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise Error(f"the call is still running after {timeout.total_seconds():g} s")
                time.sleep(_POLL_SECONDS)
        self.result()
        return True

    def is_completed(self) -> bool:
        if not self._settled and all(part.is_done() for part in self._parts):
            self.settle()
        return self._settled

    is_done = is_completed

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def synchronize(self) -> None:
        self.result()

    def result(self) -> Any:
        self.settle()
        if self._error is not None:
            raise self._error
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            on_device = self._device.type == "cuda"
            settled: torch.futures.Future[None]
            settled = torch.futures.Future(devices=[self._device] if on_device else None)
            # C++ callers such as DDP miss an error from `set_exception`, but not a callback's.
            self._future = settled.then(lambda _: self.result())
            if self._parts:
                self._complete(self, settled)
            else:
                settled.set_result(None)
        return self._future

    def settle(self) -> None:
        """Waits, and keeps any failure for `result` to raise."""
        with self._lock:
            if self._settled:
                return
            try:
                for part in self._parts:
                    part.wait()
                if self._finish is not None:
                    self._finish()
                    if self._device.type == "cuda":
                        # The result may be used on any stream.
                        torch.cuda.current_stream(self._device).synchronize()
            except Exception as error:
                self._error = error
            self._settled, self._finish = True, None


class Order:
    """Keeps staging copies, which the progress thread does not make, in the order of the calls."""

    __slots__ = ("_group", "staged", "started")

    def __init__(self, group: Group) -> None:
        self._group = group
        # The collective whose results are still to be copied to the caller's tensors.
        self.staged: Work | None = None
        # Whether a CPU collective may still be running.
        self.started = False

    def settle_staged(self) -> None:
        if (work := self.staged) is not None:
            work.settle()
            self.staged = None

    def wait_for_started(self) -> None:
        if self.started:
            self.started = False
            self._group.start([], None).wait()


class Completer:
    """Completes one group's futures, in order, on a thread that starts when first needed."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._apart: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False
        # Set when the newest future has run its callbacks. None once that was seen.
        self.newest: threading.Event | None = None

    def complete(self, work: Work, future: torch.futures.Future[None]) -> None:
        settle = partial(_complete, work, future)
        with self._lock:
            # A callback may wait for a future of its own, which must not queue behind it.
            if not (self._closed or self._is_current()):
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="allhands", daemon=True)
                    self._thread.start()
                self.newest = threading.Event()
                self._queue.put(settle)
                self._queue.put(self.newest.set)
                return
        settle()

    def complete_apart(self, work: Work, future: torch.futures.Future[None]) -> None:
        """For a transfer, which has no place in the order and may wait for any later call."""
        with self._lock:
            if not self._closed:
                thread = threading.Thread(target=_complete, args=(work, future), daemon=True)
                thread.start()
                self._apart = [*filter(threading.Thread.is_alive, self._apart), thread]
                return
        _complete(work, future)

    def keep_order(self) -> None:
        """In a backward pass, waits until earlier futures have run their callbacks.

        A DDP hook such as PowerSGD makes calls from callbacks, and those would otherwise race
        with the next bucket's call and pair differently on each rank.
        """
        newest = self.newest
        if newest is None or self._is_current():
            return
        if in_backward():
            newest.wait()
        with self._lock:
            if newest.is_set() and self.newest is newest:
                self.newest = None

    def close(self) -> None:
        """Ends the threads. The group must be destroyed first, so that every wait has ended."""
        with self._lock:
            self._closed = True
            self._queue.put(None)
        for thread in (self._thread, *self._apart):
            if thread is not None and thread is not threading.current_thread():
                thread.join()

    def _is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            task()
            # An idle thread must not keep the last call's tensors alive.
            del task


def _complete(work: Work, future: torch.futures.Future[None]) -> None:
    work.settle()
    future.set_result(None)
