"""The CUDA path, against the stand-in driver and NCCL. Nothing here touches a GPU.

torch cannot make a CUDA tensor on the stand-in. So these are CPU tensors over the stand-in's device
memory that claim to be on a GPU, and torch's streams are replaced by the stand-in's.
"""

import contextlib
import ctypes
import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from ranks import FORK, die, run_ranks
from torch._C._distributed_c10d import AllreduceOptions, ReduceOp

import allhands
from allhands._backend import backend_of
from allhands._native import Call
from allhands._tensors import Staging

pytestmark = pytest.mark.standin
Handle = ctypes.c_void_p


class Gpu:
    def __init__(self, ordinal):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", ordinal))
        self.current = Stream(self)
        torch.cuda.Stream = lambda *_, **__: Stream(self)
        torch.cuda.current_stream = lambda _: self.current
        torch.cuda.device = contextlib.nullcontext

        class Tensor(torch.Tensor):
            is_cpu, is_cuda, device = False, True, torch.device("cuda", ordinal)

            def get_device(self):
                return ordinal

        self.type = Tensor

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        handle = Handle()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle

    def tensor(self, values, dtype=torch.float32):
        values = torch.as_tensor(values, dtype=dtype)
        address = self.make("cuMemAlloc_v2", ctypes.c_size_t(values.nbytes))
        memory = (ctypes.c_char * values.nbytes).from_address(address.value)
        return torch.frombuffer(memory, dtype=dtype).copy_(values).as_subclass(self.type)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.handle = gpu, gpu.make("cuStreamCreate", 1)
        self.cuda_stream = self.handle.value

    def wait_stream(self, other):
        event = self.gpu.make("cuEventCreate", 2)
        self.gpu.call("cuEventRecord", event, other.handle)
        self.gpu.call("cuStreamWaitEvent", self.handle, event, 0)

    def synchronize(self):
        self.gpu.call("cuStreamSynchronize", self.handle)


def on_gpus(body, size=2, **settings):
    return run_ranks(lambda rank: body(rank, Gpu(rank), backend_of(None)), size, **settings)


def test_every_call_gives_the_right_values():
    def body(rank, gpu, backend):
        second = SimpleNamespace(rootRank=1, asyncOp=True)
        blocking = AllreduceOptions()
        blocking.asyncOp, blocking.reduceOp = False, ReduceOp.AVG
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64):
            tensor = gpu.tensor([4 * rank, 6], dtype)
            assert backend.allreduce([tensor], blocking) is None
            assert tensor.tolist() == [2, 6]

        tensor = gpu.tensor([rank + 1], torch.int16)
        backend.broadcast([tensor], second).wait()
        assert tensor.tolist() == [2]

        whole = gpu.tensor([rank + 1] * 2)
        backend.all_gather_single(whole, whole[rank : rank + 1]).wait()
        assert whole.tolist() == [1, 2]
        part = gpu.tensor([0])
        backend.reduce_scatter_single(part, whole).wait()
        assert part.tolist() == [2 * rank + 2]
        backend.reduce([part]).wait()
        assert part.tolist() == [[6], [4]][rank]
        backend.gather_single(whole, part, second).wait()
        assert whole.tolist() == [[1, 2], [6, 4]][rank]

        stage = Staging(backend.native)
        scatter = Call.scatter(stage.source(whole), stage.target(part), 1)
        backend._start([scatter], part.device, None).wait()
        assert part.tolist() == [[6], [4]][rank]

        received = gpu.tensor([0] * (2 * rank + 2))
        sent = gpu.tensor([10 * rank, 10 * rank + 1, 10 * rank + 2])
        backend.all_to_all_single(received, sent, [rank + 1] * 2, [1, 2]).wait()
        assert received.tolist() == [[0, 10], [1, 2, 11, 12]][rank]

        backend.start_coalescing()
        backend.send([gpu.tensor([rank + 7])], 1 - rank)
        backend.recv([part], 1 - rank)
        backend.end_coalescing().wait()
        assert part.tolist() == [8 - rank]

        with pytest.raises(ValueError, match=f"on cuda:{rank} was given a tensor on cpu"):
            backend.all_gather_single(whole, torch.ones(1))
        backend.barrier().wait()

    on_gpus(body)


def test_a_call_follows_the_work_on_the_current_stream():
    def body(rank, gpu, backend):
        tensor, update = gpu.tensor([0] * 1000), gpu.tensor([0] * 1000)
        backend.allreduce([tensor]).wait()
        for step in range(1, 30):
            gpu.current = Stream(gpu)
            update.fill_(step)
            # The stand-in runs what is on a stream later, on a thread of its own.
            to, source = Handle(tensor.data_ptr()), Handle(update.data_ptr())
            for _ in range(20):
                gpu.call("cuMemsetD8Async", to, 0, ctypes.c_size_t(4000), gpu.current.handle)
            gpu.call("cuMemcpyDtoDAsync_v2", to, source, ctypes.c_size_t(4000), gpu.current.handle)
            backend.allreduce([tensor]).wait()
            assert tensor.tolist() == [2 * step] * 1000

    on_gpus(body)


def test_buckets_are_ranged_and_an_infinity_shows_on_every_rank():
    def body(rank, gpu, backend):
        values = torch.tensor([1e-12] * 5 + [1e12] * 300)
        # Both have one layout, and are in flight together.
        buckets = [gpu.tensor(values * (rank + 1) * factor) for factor in (1, -2)]
        works = [backend.average_gradients(bucket, (5, 300), False) for bucket in buckets]
        for work, factor in zip(works, (1.5, -3), strict=True):
            result = torch.tensor(work.result().tolist())
            torch.testing.assert_close(result, values * factor, rtol=2e-3, atol=0)

        buckets[0][7] = float("inf") if rank else 1
        result = backend.average_gradients(buckets[0], (5, 300), True).result()
        assert not result.isfinite().all()

    on_gpus(body)


@pytest.mark.parametrize("trouble", ["death", "mismatch", "ctrl-c"])
def test_a_failure_reaches_wait_and_the_rank_goes_on_alone(trouble):
    attached, interrupted = FORK.Barrier(2), FORK.Event()

    def body(rank, gpu, backend):
        backend.allreduce([gpu.tensor([1])]).wait()
        attached.wait()
        if rank == 1 and trouble != "mismatch":
            return die() if trouble == "death" else interrupted.wait()
        expected = {
            "death": pytest.raises(allhands.Error, match=r"rank 1 .* died"),
            "mismatch": pytest.raises(allhands.Error, match=r"f32 x 1, .*f32 x 2, "),
            "ctrl-c": pytest.raises(KeyboardInterrupt),
        }
        with expected[trouble]:
            if trouble == "ctrl-c":
                signal.signal(signal.SIGINT, signal.default_int_handler)
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            backend.allreduce([gpu.tensor([1] * (rank + 1))]).wait()
        interrupted.set()
        with allhands.solo():
            tensor = gpu.tensor([3])
            backend_of(None).allreduce([tensor]).wait()
            assert tensor.tolist() == [3]
        torch.distributed.destroy_process_group()

    on_gpus(body, exits={1: -signal.SIGKILL} if trouble == "death" else None)
