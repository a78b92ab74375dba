"""The program of one `Pool` worker."""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

import cloudpickle

from ._line import Line, wait
from ._pool import Worker

_POLL_SECONDS = 0.2


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(line: Line, device: str) -> None:
    import torch
    import torch.distributed as dist

    from ._backend import backend_of, live_groups
    from ._world import init

    target = torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
    init()
    worker = Worker(dist.get_rank(), dist.get_world_size(), target)
    _send(line, pickle.dumps((True, None)))
    world = backend_of(None).native

    def check() -> None:
        if world in live_groups():
            world.check()

    while request := _receive(line, check):
        work, args, kwargs = pickle.loads(request)
        _send(line, cloudpickle.dumps((True, work(worker, *args, **kwargs))))
        del request, work, args, kwargs


def _send(line: Line, message: bytes) -> None:
    line.post(message)
    while line.unsent:
        wait([line], _POLL_SECONDS)
        line.step()


def _receive(line: Line, check: Callable[[], None]) -> bytearray | None:
    """Checks the group meanwhile: a peer that hangs in the kernel shows only in its heartbeat."""
    while (request := line.take()) is None and not line.hung_up:
        check()
        wait([line], _POLL_SECONDS)
        line.step()
    return request


def main() -> None:
    end, owner, device = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3]
    end.set_inheritable(False)
    line = Line(end)
    # A terminal sends Ctrl-C to the owner too, which decides whether the pool lives on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    try:
        _serve(line, device)
    except Exception:
        report = f"rank {os.environ['ALLHANDS_RANK']} of the pool failed:\n{traceback.format_exc()}"
        _send(line, pickle.dumps((False, report)))


if __name__ == "__main__":
    main()
