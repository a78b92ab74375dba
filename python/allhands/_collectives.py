"""The methods that torch calls on a backend, each turned into calls of the Rust crate."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions, ReduceOp

from ._cuda import Device
from ._native import OPS, Buffer, Call, Error, GradSync, Group, Pending
from ._tensors import Staging, counts
from ._work import Completer, Work, in_backward

_CPU = torch.device("cpu")
# A ReduceOp hashes to its number, which is the quickest way to read it.
_OPS = {hash(ReduceOp(getattr(ReduceOp, name.upper()))): code for code, name in enumerate(OPS)}
_SUM = OPS.index("sum")
# Rebuilt buckets and old models leave layouts behind, which go after this many backward passes.
_IDLE_PASSES = 16

Tensors = Sequence[Tensor]
Transfer = tuple[bool, Buffer, int]


class Collectives:
    """One process group. `opts` is one of torch's option structs, or None for its defaults.

    A method returns a `Work`, or None where the caller asked for no asynchronous call.
    """

    def __init__(self, group: Group) -> None:
        self.native = group
        # Within one host, a call is work for the very cores that a backward pass is using.
        self.overlaps_backward = group.local_size < group.size
        self._completer = Completer()
        self._device: Device | None = None
        self._timeout: float | None = None
        self._batch: list[tuple[bool, Tensor, int, int]] | None = None
        # Each layout of a DDP bucket, with the last backward pass that used it.
        self._layouts: dict[object, tuple[GradSync, int]] = {}
        self._passes = 0

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, op = Staging(self.native), self._op(opts)
        calls = [Call.all_reduce(stage.target(tensor, True), op) for tensor in tensors]
        return self._submit(calls, stage, tensors, opts)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, op, root = Staging(self.native), self._op(opts), self._root(opts)
        calls = [Call.reduce(stage.target(tensor, True), op, root) for tensor in tensors]
        return self._submit(calls, stage, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, root = Staging(self.native), self._root(opts)
        # The root only reads, so its tensor may be an expanded one.
        buffer = stage.source if root == self.native.rank else stage.target
        return self._submit(
            [Call.broadcast(buffer(t), root) for t in tensors], stage, tensors, opts
        )

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        stage, calls = Staging(self.native), []
        for parts, tensor in zip(outputs, inputs, strict=True):
            lengths = counts(parts)
            uneven = lengths if len(set(lengths)) > 1 else None
            calls.append(Call.all_gather(stage.source(tensor), stage.targets(parts), uneven))
        return self._submit(calls, stage, [part for parts in outputs for part in parts], opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        stage = Staging(self.native)
        calls = [
            Call.all_gather(stage.source(input), stage.target(output), None)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._submit(calls, stage, outputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | None:
        stage, root, (tensor,) = Staging(self.native), self._root(opts), inputs
        parts = outputs[0] if outputs and root == self.native.rank else []
        self._check_even(parts)
        output = stage.targets(parts) if parts else stage.target(tensor.new_empty(0))
        call = Call.gather(stage.source(tensor), output, root)
        return self._submit([call], stage, parts, opts, tensor.device)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        stage = Staging(self.native)
        call = Call.gather(stage.source(input), stage.target(output), self._root(opts))
        return self._submit([call], stage, [output], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work | None:
        stage, root, (tensor,) = Staging(self.native), self._root(opts), outputs
        parts = inputs[0] if inputs and root == self.native.rank else []
        self._check_even(parts)
        input = stage.sources(parts) if parts else stage.source(tensor.new_empty(0))
        return self._submit([Call.scatter(input, stage.target(tensor), root)], stage, outputs, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> Work | None:
        stage, op, calls = Staging(self.native), self._op(opts), []
        for output, parts in zip(outputs, inputs, strict=True):
            self._check_even(parts)
            calls.append(Call.reduce_scatter(stage.sources(parts, True), stage.target(output), op))
        return self._submit(calls, stage, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        stage, op = Staging(self.native), self._op(opts)
        calls = [
            Call.reduce_scatter(stage.source(input, True), stage.target(output, True), op)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._submit(calls, stage, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work | None:
        stage, uneven = Staging(self.native), None
        if output_rows or input_rows:
            uneven = self._split(input, input_rows), self._split(output, output_rows)
        call = Call.all_to_all(stage.source(input), stage.target(output), uneven)
        return self._submit([call], stage, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        stage, uneven = Staging(self.native), (counts(inputs), counts(outputs))
        call = Call.all_to_all(stage.sources(inputs), stage.targets(outputs), uneven)
        return self._submit([call], stage, outputs, opts)

    def barrier(self, opts: Any = None) -> Work | None:
        if self._device is not None:
            # As with NCCL, a barrier also means that this rank's stream has got this far.
            torch.cuda.current_stream(self._device.device).synchronize()
        timeout = None if opts is None else _seconds(opts.timeout)
        return self._submit([Call.barrier()], Staging(self.native), [], opts, _CPU, timeout)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """A plain barrier, since every call's error already names the ranks that are late."""
        blocking = BarrierOptions()
        blocking.asyncOp = False
        blocking.timeout = opts.timeout
        self.barrier(blocking)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer([(True, tensor, peer, tag) for tensor in tensors])

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer([(False, tensor, peer, tag) for tensor in tensors])

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work | None:
        raise ValueError("allhands cannot receive from any rank: give recv a src")

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Work | None:
        batch, self._batch = self._batch or [], None
        return self._transfer(batch, batched=True)

    def average_gradients(self, flat: Tensor, lengths: tuple[int, ...], is_last: bool) -> Work:
        """Averages the f32 gradients that lie end to end in `flat`, with fp16 on the wire."""
        self._completer.keep_order()
        layout = flat.is_cpu, lengths
        if layout in self._layouts:
            sync, _ = self._layouts[layout]
        else:
            group = self.native if flat.is_cpu else self._attach(flat.device).group
            sync = group.grad_sync(lengths)
        self._layouts[layout] = sync, self._passes
        if is_last:
            self._passes += 1
            oldest = self._passes - _IDLE_PASSES
            self._layouts = {key: used for key, used in self._layouts.items() if used[1] >= oldest}
        call = sync.average_flat(Staging(self.native).source(flat))
        return Work(self._begin([call], flat.device, None), flat, flat.device, self._completer)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = _seconds(timeout)

    def abort(self) -> None:
        self.native.abort("abort() was called on the process group")
        self.shutdown()

    def shutdown(self) -> None:
        try:
            self.native.destroy()
        finally:
            self._completer.close()
            self._layouts.clear()
            self._device = None

    def _submit(
        self,
        calls: Sequence[Call],
        stage: Staging,
        outputs: Tensors,
        opts: Any,
        device: torch.device | None = None,
        timeout: float | None = None,
    ) -> Work | None:
        if self._completer.newest is not None:
            self._completer.keep_order()
        blocking = opts is not None and not opts.asyncOp
        if blocking and (outputs[0].is_cpu if device is None else device.type == "cpu"):
            self.native.run(calls, timeout or self._timeout)
            if stage.copies:
                stage.copy_back()
            return None
        device = device or outputs[0].device
        parts = self._begin(calls, device, timeout)
        finish = stage.copy_back if stage.copies else None
        work = Work(parts, list(outputs), device, self._completer, finish)
        if blocking:
            work.wait()
            return None
        return work

    def _begin(
        self, calls: Sequence[Call], device: torch.device, timeout: float | None
    ) -> list[Pending]:
        """Starts `calls`, or runs them now where handing them to a thread could only cost time."""
        if device.type == "cpu" and not self.overlaps_backward and in_backward():
            self.native.run(calls, timeout or self._timeout)
            return []
        return [self._start(calls, device, timeout)]

    def _start(self, calls: Sequence[Call], device: torch.device, timeout: float | None) -> Pending:
        runner = self.native if device.type == "cpu" else self._attach(device)
        return runner.start(calls, timeout or self._timeout)

    def _attach(self, device: torch.device) -> Device:
        if self._device is None:
            with torch.cuda.device(device):
                self._device = Device(self.native, device)
        elif self._device.device != device:
            raise self.native.reject(
                f"this rank uses {self._device.device} in this group, but the tensor is on {device}"
            )
        return self._device

    def _transfer(
        self, messages: list[tuple[bool, Tensor, int, int]], batched: bool = False
    ) -> Work | None:
        if self._batch is not None:
            self._batch += messages
            return None
        stage = Staging(self.native)
        transfers: list[Transfer] = []
        tags: list[tuple[Tensor, int, int]] = []
        for sending, tensor, peer, tag in messages:
            if tag != 0:
                # Messages pair in order. The tag goes ahead, to prove that it was the right order.
                header = torch.tensor([tag], device=tensor.device).view(torch.uint64)
                transfers.append((sending, stage.target(header), peer))
                tags.append((header.view(torch.int64), tag, peer))
            buffer = stage.source(tensor) if sending else stage.target(tensor)
            transfers.append((sending, buffer, peer))

        device = messages[0][1].device if messages else _CPU
        if device.type == "cpu":
            parts = [self.native.start_transfer(*each, self._timeout) for each in transfers]
        elif self._device is None and self.native.size > 2 and not batched:
            raise ValueError(
                "a group's first CUDA call needs all its ranks; run a collective such as "
                "all_reduce on a CUDA tensor before the first send or recv"
            )
        else:
            parts = [self._start([Call.exchange(transfers)], device, None)]
        outputs = [tensor for _, tensor, _, _ in messages]
        return Work(parts, outputs, device, self._completer, self._receipt(stage, tags))

    def _receipt(self, stage: Staging, tags: list[tuple[Tensor, int, int]]) -> Callable[[], None]:
        def finish() -> None:
            for header, tag, peer in tags:
                if (sent := header.item()) != tag:
                    reason = (
                        f"a receive with tag {tag} met rank {peer}'s send with tag {sent}; "
                        "two ranks must send and receive in the same order"
                    )
                    self.native.abort(reason)
                    raise Error(reason)
            stage.copy_back()

        return finish

    def _op(self, opts: Any) -> int:
        op = _SUM if opts is None else _OPS.get(hash(opts.reduceOp))
        if op is None:
            name = opts.reduceOp.op.name
            raise self.native.reject(f"allhands has no ReduceOp.{name}, only {', '.join(OPS)}")
        return op

    def _root(self, opts: Any) -> int:
        root: int = 0 if opts is None else opts.rootRank
        if root < 0:
            raise self.native.reject(f"the root is {root}, but ranks count from 0")
        return root

    def _check_even(self, parts: Tensors) -> None:
        if len({part.numel() for part in parts}) > 1:
            raise self.native.reject("the tensors of this call's list must have the same size")

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Element counts from torch's split sizes: rows, or none for an even split."""
        size = self.native.size
        total = len(tensor) if tensor.dim() else 0
        rows = rows or [total // size] * size
        if len(rows) != size or sum(rows) != total or min(rows) < 0:
            raise self.native.reject(f"cannot split {total} rows among {size} ranks as {rows}")
        return counts(tensor.split(rows))


def _seconds(timeout: timedelta) -> float | None:
    """torch marks an unset timeout by a negative one."""
    return timeout.total_seconds() if timeout > timedelta(0) else None
