"""The program of one `Pool` worker."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from ._pool import Worker

_POLL_SECONDS = 0.2


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(pipe: Connection, device: str) -> None:
    import torch
    import torch.distributed as dist

    from ._world import init

    target = torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
    init()
    worker = Worker(dist.get_rank(), dist.get_world_size(), target)
    pipe.send_bytes(pickle.dumps((True, None)))
    while request := pipe.recv_bytes():
        work, args, kwargs = pickle.loads(request)
        pipe.send_bytes(cloudpickle.dumps((True, work(worker, *args, **kwargs))))
        del request, work, args, kwargs


def main() -> None:
    pipe, owner, device = Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3]
    os.set_inheritable(pipe.fileno(), False)
    # A terminal sends Ctrl-C to the owner too, which decides whether the pool lives on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    try:
        _serve(pipe, device)
    except EOFError:
        if os.getppid() == owner:
            _report(pipe)
    except Exception:
        _report(pipe)


def _report(pipe: Connection) -> None:
    report = f"rank {os.environ['ALLHANDS_RANK']} of the pool failed:\n{traceback.format_exc()}"
    pipe.send_bytes(pickle.dumps((False, report)))


if __name__ == "__main__":
    main()
