"""The failure contract holds through torch."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, die, on_ranks, run_ranks
from torch.nn.parallel import DistributedDataParallel as DDP

import allhands
from allhands._backend import backend_of

KILLED = {1: -signal.SIGKILL}
DIED = r"rank 1 \(.*\) died"


def ddp_loss(hook=None):
    """A loss whose backward pass makes the next call."""
    model = DDP(torch.nn.Linear(4, 4))
    if hook is not None:
        model.register_comm_hook(None, hook)
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
    return model, model(torch.ones(4)).sum()


def all_reduce(**options):
    return dist.all_reduce(torch.ones(4), **options)


WAITS = {
    "blocking": all_reduce,
    "work": lambda: all_reduce(async_op=True).wait(),
    "future": lambda: all_reduce(async_op=True).get_future().wait(),
    "recv": lambda: dist.recv(torch.ones(4), 1),
    "new_group": dist.new_group,
    "main_first": lambda: allhands.main_first(print),
}
BACKWARDS = ["backward", "hook", "overlapped backward", "overlapped hook"]


def prepare(way):
    """A function that waits for rank 1 in the given way."""
    if way in WAITS:
        return WAITS[way]
    # Between hosts, a backward pass waits in torch's C++ for a call on another thread.
    backend_of(None).overlaps_backward = "overlapped" in way
    model, loss = ddp_loss(allhands.fp16_compress_hook if "hook" in way else None)
    return lambda: (loss.backward(), model)


@pytest.mark.parametrize("way", [*WAITS, *BACKWARDS])
def test_a_death_reaches_the_caller(way):
    ready = FORK.Event()

    def body(rank):
        wait = prepare(way)
        if rank == 1:
            ready.wait()
            die()
        ready.set()
        with pytest.raises(RuntimeError, match=DIED):
            wait()
        with pytest.raises(allhands.Error, match=DIED):
            dist.barrier()
        with pytest.raises(allhands.Error, match=DIED):
            dist.new_group()
        dist.new_group([0]).barrier().wait()
        dist.destroy_process_group()

    run_ranks(body, exits=KILLED)


@pytest.mark.parametrize("way", [*WAITS, *BACKWARDS])
def test_ctrl_c_interrupts_a_blocked_call(way):
    interrupted = FORK.Event()

    def body(rank):
        wait = prepare(way)
        if rank == 1:
            # Only Ctrl-C can end rank 0's wait.
            interrupted.wait()
            # A group that never formed has nothing to abort, and the world is unharmed.
            cause = "left" if way == "new_group" else "interrupted"
            with pytest.raises(allhands.Error, match=rf"rank 0 .*{cause}"):
                dist.barrier()
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        errors = []
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                wait()
            except RuntimeError as error:
                # Out of torch's C++, the call's own error comes first.
                errors.append(str(error))
                time.sleep(1)
        interrupted.set()
        assert all("interrupted" in error for error in errors), errors

    run_ranks(body)


@pytest.mark.parametrize("way", ["blocking", "future"])
def test_a_programs_own_signal_handler_does_not_break_the_call(way):
    sent = FORK.Event()

    def press():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        sent.set()

    def body(rank):
        presses = []
        if rank == 0:
            signal.signal(signal.SIGINT, lambda *_: presses.append(1))
            threading.Timer(0.1, press).start()
        else:
            sent.wait()
        WAITS[way]()
        dist.barrier()
        return len(presses)

    assert run_ranks(body) == [1, 0]


@on_ranks()
def test_calls_that_differ_fail_on_every_rank(rank):
    with pytest.raises(allhands.Error, match=r"root=0.*root=1"):
        dist.broadcast(torch.ones(4), rank)


@on_ranks()
def test_types_that_travel_as_bytes_are_compared_too(rank):
    def send(tensor, group):
        (dist.recv if rank else dist.send)(tensor, 1 - rank, group)
        dist.barrier(group)

    def all_gather(tensor, group):
        dist.all_gather_into_tensor(tensor.new_empty(8), tensor, group)

    for dtypes, message in [
        ((torch.int16, torch.uint16), "the types differ"),
        ((torch.float8_e4m3fn, torch.float8_e5m2), "the types differ"),
        ((torch.float8_e4m3fn, torch.uint8), "u8 x 4"),
    ]:
        for call in (all_gather, send):
            group = dist.new_group()
            with pytest.raises(allhands.Error, match=message):
                call(torch.zeros(4, dtype=dtypes[rank]), group)
            dist.barrier()


@on_ranks()
def test_a_call_that_one_rank_refused_pairs_with_no_other(rank):
    if rank == 0:
        with pytest.raises(ValueError):
            dist.all_reduce(torch.ones(4).to_sparse())
    with pytest.raises(allhands.Error, match="rejected"):
        all_reduce()


@pytest.mark.parametrize(
    "where", [pytest.param("group", marks=pytest.mark.current_torch), "set_timeout"]
)
def test_a_late_rank_is_named_at_the_deadline(where):
    done = FORK.Event()

    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=4) if where == "group" else None)
        if where == "set_timeout":
            group.set_timeout(timedelta(milliseconds=200))
        if rank == 1:
            done.wait()
            return
        with pytest.raises(allhands.Error, match=r"timed out .* waiting for rank 1"):
            all_reduce(group=group)
        done.set()

    run_ranks(body)


@on_ranks()
def test_an_exit_without_destroy_is_leaving_and_the_error_points_to_solo(rank):
    all_reduce(async_op=True).get_future().wait()
    if rank == 0:
        with pytest.raises(allhands.Error, match=r"(?s)rank 1 .* left.*allhands\.solo\(\)"):
            all_reduce()


@pytest.mark.current_torch
@on_ranks()
def test_new_group_does_not_wait_for_a_rank_that_has_left(rank):
    if rank == 0:
        with pytest.raises(allhands.Error, match=r"rank 1 .* left"):
            dist.new_group()


@on_ranks()
def test_the_rendezvous_timeouts_variable_bounds_new_group(rank):
    if rank == 0:
        os.environ["ALLHANDS_RENDEZVOUS_TIMEOUT"] = "0.2"
        with pytest.raises(allhands.Error, match="rank 1"):
            dist.new_group()
    dist.barrier()


@on_ranks(exits={1: 1})
def test_an_uncaught_exception_reaches_the_others(rank):
    if rank == 1:
        raise KeyError("no such column")
    with pytest.raises(allhands.Error, match=r"rank 1 .* KeyError: 'no such column'"):
        all_reduce()


def test_an_exit_does_not_wait_for_a_call_that_cannot_finish():
    def body(rank):
        if rank == 0:
            all_reduce(async_op=True).get_future()
        else:
            with pytest.raises(allhands.Error, match="rank 0"):
                dist.recv(torch.ones(1), 0)

    run_ranks(body)


@on_ranks()
def test_a_forked_child_cannot_use_the_group_and_does_not_harm_it(rank):
    def child():
        with pytest.raises(allhands.Error, match="forked child"):
            all_reduce()
        dist.destroy_process_group()
        sys.exit(7)

    all_reduce(async_op=True).get_future().wait()
    process = FORK.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 7
    assert all_reduce(async_op=True).get_future().wait()[0].tolist() == [2] * 4
