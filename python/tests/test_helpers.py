"""init, solo, main-first, exact evaluation and the pool."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, die, on_ranks, run, run_ranks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import allhands
from allhands import _backend, _world
from allhands._native import Group


def count_ranks(group=None):
    ones = torch.ones(1)
    dist.all_reduce(ones, group=group, async_op=True).get_future().wait()
    return int(ones)


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("method", ["env", "tcp", "file", "store", "init"])
def test_destroy_and_init_can_follow_each_other_many_times(method, tmp_path):
    # Bound but not listening, which keeps the port from others and leaves it to torch.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]

    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT=str(port), ALLHANDS_TOKEN="secret")
        options = {
            "tcp": {"init_method": f"tcp://127.0.0.1:{port}"},
            "file": {"init_method": f"file://{tmp_path}/store"},
            "store": {"store": dist.FileStore(str(tmp_path / "own"), 2)},
        }.get(method, {})
        used = []
        for _ in range(12):
            if method == "init":
                allhands.init()
                allhands.init()
            else:
                dist.init_process_group("allhands", rank=rank, world_size=2, **options)
            assert count_ranks() == count_ranks(dist.new_group()) == 2
            dist.destroy_process_group()
            used.append(resources())
        # A store's server may or may not have accepted the next cycle's connection yet.
        assert all(last <= first + 2 for first, last in zip(used[1], used[-1], strict=True))

    with reserved:
        run_ranks(body, backend=None)


LAUNCHED = """
import torch, torch.distributed as dist
for cycle in range(4):
    if cycle % 2:
        __import__("allhands").init()
    else:
        dist.init_process_group("allhands")
    ones = torch.ones(1)
    dist.all_reduce(ones, async_op=True).get_future().wait()
    print(f"counted {int(ones)}\\n", end="")
    if cycle < 3:
        dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "launcher",
    [
        ["allhands", "run", "-n", "2", "--", "python"],
        ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    ],
    ids=lambda launcher: launcher[0],
)
def test_it_loads_with_no_import_under_a_launcher_and_exits_cleanly(launcher, tmp_path):
    (tmp_path / "script.py").write_text(LAUNCHED)
    output = run(*launcher, tmp_path / "script.py")
    assert output.count("counted 2") == 8 and "allhands:" not in output


@pytest.mark.current_torch
def test_the_command_starts_copies_of_itself_and_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported torch')")
    run("allhands", "doctor", env={"PYTHONPATH": str(tmp_path)})
    assert "--no-such" in run("allhands", "--no-such", succeeds=False)


@on_ranks(1, backend=None)
def test_init_without_a_launcher_is_a_world_of_one(rank):
    allhands.init()
    assert count_ranks() == 1 and "WORLD_SIZE" not in os.environ


@on_ranks(1, backend="gloo")
def test_init_refuses_to_pass_another_backend_off_as_its_own(rank):
    with pytest.raises(allhands.Error, match="not 'gloo'"):
        allhands.init()


@on_ranks(3)
def test_solo_is_a_world_of_one_and_the_others_sleep_past_their_deadline(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    impatient, entered = dist.new_group(), dist.group.WORLD
    impatient.set_timeout(timedelta(seconds=3))
    if rank == 1:
        with allhands.solo():
            entered.send([torch.ones(1)], 0, 0).wait()
            entered.send([torch.ones(1)], 2, 0).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
            assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == ("0", "1")
            assert count_ranks() == count_ranks(dist.new_group()) == 1
            DDP(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
            with pytest.raises(allhands.Error, match="inside a section"):
                dist.barrier(impatient)
            time.sleep(4)
        impatient.set_timeout(timedelta(minutes=5))
    else:
        dist.recv(torch.ones(1), 1)
    dist.barrier(impatient)
    assert (dist.get_rank(), os.environ["RANK"]) == (rank, str(rank))
    assert count_ranks() == count_ranks(dist.new_group()) == 3


@on_ranks(exits={1: -signal.SIGKILL})
def test_solo_works_after_the_group_has_failed(rank):
    if rank == 1:
        die()
    with pytest.raises(allhands.Error):
        dist.barrier()
    with allhands.solo():
        assert count_ranks() == 1


@on_ranks()
def test_what_was_made_outside_solo_gives_no_partial_result_inside(rank):
    def hooked(state):
        model = DDP(torch.nn.Linear(2, 2))
        model.register_comm_hook(state, allhands.fp16_compress_hook)
        return model(torch.ones(2)).sum(), model

    metrics, (loss, _model) = allhands.Metrics(), hooked(None)
    metrics.record("rank", torch.tensor([rank]))
    with allhands.solo():
        with pytest.raises(allhands.Error, match="inside a section"):
            metrics.means()
        with pytest.raises(RuntimeError, match=r"model\.process_group"):
            loss.backward()
        loss, _model = hooked(dist.group.WORLD)
        loss.backward()
    assert metrics.means() == {"rank": 0.5}


@on_ranks()
def test_solo_is_a_world_of_one_after_a_destroy_too(rank):
    dist.destroy_process_group()
    os.environ.update(ALLHANDS_RANK=str(rank), ALLHANDS_SIZE="2")
    with allhands.solo():
        assert list(allhands.ShardSampler(range(3))) == [0, 1, 2]
        allhands.init()
        dist.destroy_process_group()
        allhands.init()
        assert count_ranks() == 1
    assert not dist.is_initialized()


@on_ranks(3, backend="gloo")
def test_a_subgroup_as_large_as_a_host_is_not_taken_for_one_host(rank):
    os.environ["LOCAL_WORLD_SIZE"] = "2"

    def through(store, rank, size, one_host, *rest):
        assert not one_host
        # The test itself stays on loopback.
        return Group.through(store, rank, size, True, *rest)

    _backend.Group = SimpleNamespace(through=through)
    pair = dist.new_group([0, 2], backend="allhands")
    assert rank == 1 or count_ranks(pair) == 2
    dist.barrier()


@pytest.mark.parametrize("text", ["::1", "[::1]", ' "[::1]"\r', "'::1'"])
def test_master_addr_may_have_quotes_and_brackets(text, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", text)
    assert _world._master_address() == "::1"


def test_main_first_runs_first_and_its_failure_reaches_the_others(tmp_path):
    def download(name):
        fetched = not (tmp_path / name).exists()
        time.sleep(0.1)
        (tmp_path / name).touch()
        return fetched

    def body(rank):
        with pytest.raises(allhands.Error if rank else FileNotFoundError, match="no/such"):
            allhands.main_first(download, "no/such")
        return allhands.main_first(download, "a"), allhands.local_main_first(download, name="b")

    assert run_ranks(body, 3) == [(True, True), (False, False), (False, False)]


@on_ranks(3)
def test_evaluation_is_exact_and_in_order_for_any_number_of_rows(rank):
    for total in (1, 2, 7, 100):
        rows = torch.arange(2.0 * total).view(total, 2)
        sampler, metrics = allhands.ShardSampler(rows), allhands.Metrics()
        batches = list(DataLoader(rows, batch_size=2, sampler=sampler))
        for batch in batches:
            metrics.record("first", batch[:, 0])
        assert metrics.means() == {"first": total - 1}
        assert torch.equal(sampler.gather(batches), rows)
    with pytest.raises(ValueError, match="rank 1 gave 32 results for its 33 rows"):
        sampler.gather(torch.cat(batches)[1 if rank == 1 else 0 :])


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.current_torch
def test_a_pool_keeps_state_until_a_worker_fails(monkeypatch):
    monkeypatch.setenv("ALLHANDS_RUN_SOCKET", "the owner's launcher")

    def add(worker, amount):
        ones = torch.ones(1)
        dist.all_reduce(ones)
        worker.state["total"] = worker.state.get("total", worker.rank) + amount * int(ones)
        return worker.state["total"]

    with allhands.Pool(["cpu", "cpu"]) as pool:
        assert pool.run(add, 10) == [20, 21]
        with pytest.raises(TypeError, match="pickle"):
            pool.run(add, threading.Lock())
        assert pool.run(add, amount=1) == [22, 23]
        pids = pool.run(lambda worker: os.getpid())
        large = os.urandom(5_000_000)
        assert pool.run(lambda worker: large) == [large] * 2
        assert pool.run(lambda worker: os.getenv("ALLHANDS_RUN_SOCKET")) == [None] * 2
        with pytest.raises(allhands.Error, match=r"(?s)rank 1 of the pool failed.*ZeroDivision"):
            pool.run(lambda worker: 1 / 0 if worker.rank else dist.barrier())
        assert all(map(has_ended, pids))
        with pytest.raises(allhands.Error, match="closed"):
            pool.run(add, 1)


@pytest.mark.current_torch
@pytest.mark.parametrize("size", [1, 2])
def test_a_pool_does_not_wait_for_a_frozen_worker(monkeypatch, size):
    monkeypatch.setenv("ALLHANDS_HEARTBEAT_TIMEOUT", "3")
    monkeypatch.setattr("allhands._pool._EXIT_SECONDS", 0.1)
    named = rf"rank {size - 1} \(.*frozen"
    with allhands.Pool(["cpu"] * size) as pool, pytest.raises(allhands.Error, match=named):
        pool.run(lambda worker: worker.rank == size - 1 and os.kill(os.getpid(), signal.SIGSTOP))


@pytest.mark.current_torch
def test_a_pool_does_not_wait_for_a_dead_worker_whose_child_lives():
    def fork(worker):
        if (child := os.fork()) == 0:
            time.sleep(3600)
        return os.getpid(), child

    with allhands.Pool(["cpu"]) as pool:
        ((worker, child),) = pool.run(fork)
        try:
            os.kill(worker, signal.SIGKILL)
            with pytest.raises(allhands.Error, match=r"rank 0 .* died: Killed"):
                pool.run(print, bytes(5_000_000))
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.current_torch
def test_a_busy_worker_ends_with_its_owner():
    pids = FORK.SimpleQueue()

    def owner(rank):
        pool = allhands.Pool(["cpu"])
        pids.put(pool.run(lambda worker: os.getpid())[0])
        threading.Timer(0.2, die).start()
        pool.run(lambda worker: time.sleep(3600))

    run_ranks(owner, 1, backend=None, exits={0: -signal.SIGKILL})
    worker, deadline = pids.get(), time.monotonic() + 60
    while not has_ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_public_name_exists():
    assert all(getattr(allhands, name) for name in allhands.__all__)
    assert sys.modules["allhands"].__version__ in run("allhands", "--version")
