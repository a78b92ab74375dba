"""A DDP communication hook over the crate's fused fp16 buckets."""

import torch
import torch.distributed as dist

from ._backend import backend_of
from ._native import Error
from ._world import solo_hides_ranks


def fp16_compress_hook(
    process_group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket with fp16 on the wire, in place of torch's hook of the same name.

    Each gradient is scaled into fp16's range first, so large ones do not overflow and small ones
    do not vanish. If any rank has a value that is not finite, so does the result on all, which
    is what a GradScaler looks for. A bucket that is not float32 is averaged in its own type.

        model.register_comm_hook(None, allhands.fp16_compress_hook)
    """
    if process_group is None and solo_hides_ranks():
        raise Error(
            "inside solo(), the hook cannot tell which world its DDP wrapper belongs to; "
            "register it with model.process_group in place of None"
        )
    flat = bucket.buffer()
    backend = backend_of(process_group, flat.device)
    if flat.dtype != torch.float32:
        work = dist.all_reduce(flat, dist.ReduceOp.AVG, process_group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])
    lengths = tuple(gradient.numel() for gradient in bucket.gradients())
    return backend.average_gradients(flat, lengths, bucket.is_last()).get_future()
