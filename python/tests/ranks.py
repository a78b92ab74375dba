"""Runs a function as several ranks. They are forked, because importing torch takes seconds."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

# Only there to catch a hang.
DEADLINE = 600
FORK = multiprocessing.get_context("fork")


def run_ranks(body, size=2, backend="allhands", exits=None, **options):
    """The results of `body(rank)`. `exits` maps a rank to the exit code it must have, if not 0."""

    def main(rank, directory):
        if backend is not None:
            method = f"file://{directory}/store"
            dist.init_process_group(backend, method, rank=rank, world_size=size, **options)
        Path(directory, str(rank)).write_bytes(pickle.dumps(body(rank)))

    with tempfile.TemporaryDirectory() as directory:
        processes = [FORK.Process(target=main, args=(rank, directory)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + DEADLINE
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert codes == [(exits or {}).get(rank, 0) for rank in range(size)]
        files = [Path(directory, str(rank)) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def on_ranks(size=2, **settings):
    """Makes a test of a function that every rank runs."""

    def decorate(body):
        def test():
            run_ranks(body, size, **settings)

        return test

    return decorate


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run(*command, succeeds=True, env=None, cwd=None):
    """The output of a command, with this environment's programs on the path."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"PATH": path} | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=DEADLINE)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode == 0) == succeeds, output
    return output
