"""The methods that torch calls on a backend, each turned into calls of the Rust crate."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions, ReduceOp

from ._cuda import Device
from ._native import OPS, Buffer, Call, Error, GradSync, Group, Pending
from ._tensors import Staging, TransferStaging, counts, type_digest
from ._work import Completer, Order, Work, in_backward

_CPU = torch.device("cpu")
# A ReduceOp hashes to its number, which is the quickest way to read it.
_OPS = {hash(ReduceOp(getattr(ReduceOp, name.upper()))): code for code, name in enumerate(OPS)}
_SUM = OPS.index("sum")
# Rebuilt buckets and old models leave layouts behind, which go after this many backward passes.
_IDLE_PASSES = 16

Tensors = Sequence[Tensor]
Transfer = tuple[bool, Buffer, int]
# What went ahead of a message, with this rank's tag, its type and the peer.
Header = tuple[Tensor, int, torch.dtype, int]


class Collectives:
    """One process group. `opts` is one of torch's option structs, or None for its defaults.

    A method returns a `Work`, or None where the caller asked for no asynchronous call.
    """

    def __init__(self, group: Group) -> None:
        self.native = group
        # Within one host, a call is work for the very cores that a backward pass is using.
        self.overlaps_backward = group.local_size < group.size
        self._completer = Completer()
        self._order = Order(group)
        self._device: Device | None = None
        self._timeout: float | None = None
        self._batch: list[tuple[bool, Tensor, int, int]] | None = None
        self._batched_works: list[Work] = []
        # Each layout of a DDP bucket, with the last backward pass that used it.
        self._layouts: dict[object, tuple[GradSync, int]] = {}
        self._passes = 0

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, op = Staging(self.native, self._order), self._op(opts)
        calls = [Call.all_reduce(stage.target(tensor, True), op) for tensor in tensors]
        return self._submit(calls, stage, tensors, opts)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, op, root = Staging(self.native, self._order), self._op(opts), self._root(opts)
        calls = [Call.reduce(stage.target(tensor, True), op, root) for tensor in tensors]
        return self._submit(calls, stage, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work | None:
        stage, root = Staging(self.native, self._order), self._root(opts)
        # The root only reads, so its tensor may be an expanded one.
        buffer = stage.source if root == self.native.rank else stage.target
        return self._submit(
            [Call.broadcast(buffer(t), root) for t in tensors], stage, tensors, opts
        )

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        stage, calls = Staging(self.native, self._order), []
        for parts, tensor in zip(outputs, inputs, strict=True):
            self._check_types(tensor, *parts)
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
        stage, calls = Staging(self.native, self._order), []
        for output, input in zip(outputs, inputs, strict=True):
            self._check_types(input, output)
            calls.append(Call.all_gather(stage.source(input), stage.target(output), None))
        return self._submit(calls, stage, outputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | None:
        stage, root, (tensor,) = Staging(self.native, self._order), self._root(opts), inputs
        parts = outputs[0] if outputs and root == self.native.rank else []
        self._check_even(parts)
        self._check_types(tensor, *parts)
        output = stage.targets(parts) if parts else stage.target(tensor.new_empty(0))
        call = Call.gather(stage.source(tensor), output, root)
        return self._submit([call], stage, parts, opts, tensor.device)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        stage = Staging(self.native, self._order)
        self._check_types(input, output)
        call = Call.gather(stage.source(input), stage.target(output), self._root(opts))
        return self._submit([call], stage, [output], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work | None:
        stage, root, (tensor,) = Staging(self.native, self._order), self._root(opts), outputs
        parts = inputs[0] if inputs and root == self.native.rank else []
        self._check_even(parts)
        self._check_types(tensor, *parts)
        input = stage.sources(parts) if parts else stage.source(tensor.new_empty(0))
        return self._submit([Call.scatter(input, stage.target(tensor), root)], stage, outputs, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> Work | None:
        stage, op, calls = Staging(self.native, self._order), self._op(opts), []
        for output, parts in zip(outputs, inputs, strict=True):
            self._check_even(parts)
            source, target = stage.sources(parts, True), stage.target(output, True)
            calls.append(Call.reduce_scatter(source, target, op))
        return self._submit(calls, stage, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        stage, op = Staging(self.native, self._order), self._op(opts)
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
        stage, uneven = Staging(self.native, self._order), None
        self._check_types(input, output)
        if output_rows or input_rows:
            uneven = self._split(input, input_rows), self._split(output, output_rows)
        else:
            self._rows(input, [])
            self._rows(output, [])
        call = Call.all_to_all(stage.source(input), stage.target(output), uneven)
        return self._submit([call], stage, [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        stage, uneven = Staging(self.native, self._order), (counts(inputs), counts(outputs))
        self._check_types(*inputs, *outputs)
        call = Call.all_to_all(stage.sources(inputs), stage.targets(outputs), uneven)
        return self._submit([call], stage, outputs, opts)

    def barrier(self, opts: Any = None) -> Work | None:
        if self._device is not None:
            # As with NCCL, a barrier also means that this rank's stream has got this far.
            torch.cuda.current_stream(self._device.device).synchronize()
        timeout = None if opts is None else _seconds(opts.timeout)
        return self._submit(
            [Call.barrier()], Staging(self.native, self._order), [], opts, _CPU, timeout
        )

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
        self._batch, self._batched_works = [], []

    def end_coalescing(self) -> Work | None:
        """torch drops the `Work` of each collective in the batch, and waits for this one."""
        batch, self._batch = self._batch or [], None
        works, self._batched_works = self._batched_works, []
        return self._transfer(batch, works)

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
        call = sync.average_flat(Staging(self.native, self._order).source(flat))
        parts = self._begin([call], flat.device, None)
        return Work(parts, flat, flat.device, self._completer.complete)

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
            self._device = self._order.staged = None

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
        on_cpu = outputs[0].is_cpu if device is None else device.type == "cpu"
        if blocking and on_cpu and not stage.as_bytes:
            self.native.run(calls, timeout or self._timeout)
            if stage.copies:
                stage.copy_back()
            return None
        device = device or outputs[0].device
        return self._submit_as_work(calls, stage, outputs, device, timeout, blocking)

    def _submit_as_work(
        self,
        calls: Sequence[Call],
        stage: Staging,
        outputs: Tensors,
        device: torch.device,
        timeout: float | None,
        blocking: bool,
    ) -> Work | None:
        compare = None
        if stage.as_bytes:
            share, compare = self._share_types(stage.as_bytes)
            if device.type == "cpu":
                calls = [share, *calls]
            else:
                self.native.run([share], self._timeout)

        def finish() -> None:
            if compare is not None:
                compare()
            if stage.copies:
                stage.copy_back()
                self._order.staged = None

        parts = self._begin(calls, device, timeout, blocking)
        work = Work(
            parts,
            list(outputs),
            device,
            self._completer.complete,
            finish if stage.copies or compare else None,
        )
        if blocking:
            work.wait()
            return None
        if stage.copies:
            self._order.staged = work
        if self._batch is not None:
            self._batched_works.append(work)
        return work

    def _share_types(self, dtypes: Sequence[torch.dtype]) -> tuple[Call, Callable[[], None]]:
        """A call that tells each rank the others' types, and the check to make once it is done."""
        digest, stage = type_digest(dtypes), Staging(self.native)
        digests = torch.full((self.native.size,), digest, dtype=torch.uint32, device=_CPU)

        def compare() -> None:
            for peer, theirs in enumerate(digests.tolist()):
                if theirs != digest:
                    self._fail_for_types(dtypes[0], peer)

        return Call.all_gather(stage.source(digests[:1]), stage.target(digests), None), compare

    def _fail_for_types(self, dtype: torch.dtype, peer: int) -> NoReturn:
        self._fail(f"the types differ: rank {self.native.rank} has {dtype}, rank {peer} another")

    def _fail(self, reason: str) -> NoReturn:
        self.native.abort(reason)
        raise Error(reason)

    def _begin(
        self, calls: Sequence[Call], device: torch.device, timeout: float | None, now: bool = False
    ) -> list[Pending]:
        """Starts `calls`, or runs them now where handing them to a thread could only cost time."""
        if device.type == "cpu" and (now or (not self.overlaps_backward and in_backward())):
            self.native.run(calls, timeout or self._timeout)
            return []
        return [self._start(calls, device, timeout)]

    def _start(self, calls: Sequence[Call], device: torch.device, timeout: float | None) -> Pending:
        if device.type != "cpu":
            return self._attach(device).start(calls, timeout or self._timeout)
        self._order.started = True
        return self.native.start(calls, timeout or self._timeout)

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
        self, messages: list[tuple[bool, Tensor, int, int]], batched: Sequence[Work] | None = None
    ) -> Work | None:
        """`batched` has the collectives of the batch that these messages end, if there is one."""
        if self._batch is not None:
            self._batch += messages
            return None
        stage = TransferStaging(self.native)
        transfers: list[Transfer] = []
        headers: list[Header] = []
        for sending, tensor, peer, tag in messages:
            buffer = stage.source(tensor) if sending else stage.target(tensor)
            digest = type_digest([tensor.dtype])
            if tag or digest:
                # Messages pair in order. The tag goes ahead, to prove that it was the right order.
                header = torch.tensor([tag, digest], device=tensor.device)
                transfers.append((sending, stage.target(header.view(torch.uint64)), peer))
                headers.append((header, tag, tensor.dtype, peer))
            transfers.append((sending, buffer, peer))

        device = messages[0][1].device if messages else _CPU
        if device.type == "cpu":
            parts = [self.native.start_transfer(*each, self._timeout) for each in transfers]
        elif self._device is None and self.native.size > 2 and batched is None:
            raise ValueError(
                "a group's first CUDA call needs all its ranks; run a collective such as "
                "all_reduce on a CUDA tensor before the first send or recv"
            )
        else:
            # A tensor on another GPU is left to the extension, which refuses it as a transfer.
            gpu = self._device or self._attach(device)
            parts = [gpu.start([Call.exchange(transfers)], self._timeout)]
        outputs = [tensor for _, tensor, _, _ in messages]
        complete, finish = self._completer.complete_apart, self._receipt(stage, headers)
        return Work([*(batched or ()), *parts], outputs, device, complete, finish)

    def _receipt(self, stage: Staging, headers: list[Header]) -> Callable[[], None]:
        def finish() -> None:
            for header, tag, dtype, peer in headers:
                sent, digest = header.tolist()
                if sent != tag:
                    self._fail(
                        f"a receive with tag {tag} met rank {peer}'s send with tag {sent}; "
                        "two ranks must send and receive in the same order"
                    )
                if digest != type_digest([dtype]):
                    self._fail_for_types(dtype, peer)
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

    def _check_types(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if tensor.dtype != tensors[0].dtype:
                raise self.native.reject(
                    f"the tensors of one call have types {tensors[0].dtype} and {tensor.dtype}"
                )

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Element counts from torch's split sizes."""
        return counts(tensor.split(self._rows(tensor, rows)))

    def _rows(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Each rank's rows, from torch's split sizes: rows, or none for an even split."""
        size = self.native.size
        total = len(tensor) if tensor.dim() else 0
        rows = rows or [total // size] * size
        if len(rows) != size or sum(rows) != total or min(rows) < 0:
            raise self.native.reject(f"cannot split {total} rows among {size} ranks as {rows}")
        return rows


def _seconds(timeout: timedelta) -> float | None:
    """torch marks an unset timeout by a negative one."""
    return timeout.total_seconds() if timeout > timedelta(0) else None
