"""Orders a group's CUDA calls after torch's current stream."""

from collections import deque
from collections.abc import Sequence

import torch

from ._native import Call, Group, Pending


class Device:
    """The NCCL side of a group. Making one is a collective."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.device = device
        self.group = group.attach_cuda(device.index)
        # High priority lets a collective start between the kernels of a backward pass.
        self._side = torch.cuda.Stream(device, priority=-1)
        # Each keeps its tensors from torch's allocator, which does not know of the side stream.
        self._in_flight: deque[Pending] = deque()

    def start(self, calls: Sequence[Call], timeout: float | None) -> Pending:
        """Enqueues `calls` after the current stream's work so far, to run beside what follows."""
        while self._in_flight and self._in_flight[0].is_done():
            self._in_flight[0].wait()
            self._in_flight.popleft()
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        # Attaching and enqueueing make this device current, and torch's choice must outlast that.
        with torch.cuda.device(self.device):
            pending = self.group.start(calls, self._side.cuda_stream, timeout)
        self._in_flight.append(pending)
        return pending
