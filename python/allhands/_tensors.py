"""From torch's tensors to the flat memory that a collective takes."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ._native import DTYPES, Buffer, Group
from ._work import Order

_NAMES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.bool: "bool",
}
_CODES = {dtype: DTYPES.index(name) for dtype, name in _NAMES.items()}
_STRIDED = torch.strided


def counts(tensors: Sequence[Tensor]) -> list[int]:
    """How many elements each tensor has as a `Buffer`, where other types travel as bytes."""
    return [tensor.numel() if tensor.dtype in _CODES else tensor.nbytes for tensor in tensors]


def type_digest(dtypes: Sequence[torch.dtype]) -> int:
    """Tells apart the types that travel as bytes, which the crate cannot. 0 if there are none."""
    return zlib.crc32("".join(str(dtype) for dtype in dtypes if dtype not in _CODES).encode())


class Staging:
    """The buffers of one call. A contiguous tensor is passed as it is, any other as a copy."""

    __slots__ = ("_group", "_order", "as_bytes", "copies")

    def __init__(self, group: Group, order: Order | None = None) -> None:
        if order is not None and order.staged is not None:
            order.settle_staged()
        self._group = group
        self._order = order
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.as_bytes: tuple[torch.dtype, ...] = ()

    def source(self, tensor: Tensor, reduced: bool = False) -> Buffer:
        """Memory that the call reads."""
        return self._buffer(self._flat(tensor), reduced)

    def target(self, tensor: Tensor, reduced: bool = False) -> Buffer:
        """Memory that the call writes, and may read first."""
        flat = self._flat(tensor)
        if flat is not tensor:
            self.copies.append((tensor, flat))
        return self._buffer(flat, reduced)

    def sources(self, tensors: Sequence[Tensor], reduced: bool = False) -> Buffer:
        """The tensors end to end, for the call to read."""
        self._check_alike(tensors)
        self._before_copy(tensors[0])
        return self._buffer(torch.cat([self._flat(t).detach().view(-1) for t in tensors]), reduced)

    def targets(self, tensors: Sequence[Tensor]) -> Buffer:
        """Room for the tensors end to end, for the call to write."""
        self._check_alike(tensors)
        lengths = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(lengths), dtype=tensors[0].dtype, device=tensors[0].device)
        self.copies += [
            (tensor, part.view(tensor.shape))
            for tensor, part in zip(tensors, flat.split(lengths), strict=True)
        ]
        return self._buffer(flat, False)

    def copy_back(self) -> None:
        """Moves the results to the caller's tensors, once the call is done."""
        # The one mode that may write both inference tensors and leaves that require a gradient.
        with torch.inference_mode():
            for tensor, flat in self.copies:
                tensor.copy_(flat)

    def _flat(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not _STRIDED:
            raise self._refusal(
                f"allhands takes dense tensors, not {tensor.layout}; use to_dense(), "
                "or sparse=False in an Embedding"
            )
        if tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()):
            return tensor
        self._before_copy(tensor)
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def _before_copy(self, tensor: Tensor) -> None:
        """An earlier call may still be writing it."""
        if self._order is not None and tensor.is_cpu:
            self._order.wait_for_started()

    def _refusal(self, message: str) -> ValueError:
        return self._group.reject(message)

    def _buffer(self, flat: Tensor, reduced: bool) -> Buffer:
        if not (flat.is_cpu or flat.is_cuda):
            raise self._refusal(f"allhands takes CPU and CUDA tensors, not {flat.device}")
        code = _CODES.get(flat.dtype)
        if code is not None:
            return Buffer(flat, flat.data_ptr(), flat.numel(), code, flat.get_device())
        if reduced:
            raise self._refusal(f"allhands can move {flat.dtype} but cannot reduce it")
        self.as_bytes += (flat.dtype,)
        return Buffer(flat, flat.data_ptr(), flat.nbytes, _CODES[torch.uint8], flat.get_device())

    def _check_alike(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self._group.size:
            raise self._refusal(
                f"the list has {len(tensors)} tensors, but the group has {self._group.size} ranks"
            )
        if len({(tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}) > 1:
            raise self._refusal("the tensors of a list must share a type, device and layout")


class TransferStaging(Staging):
    """For sends and receives, whose refusal must not count as that of a collective."""

    __slots__ = ()

    def _refusal(self, message: str) -> ValueError:
        return ValueError(message)
