"""Tells torch about the backend. It runs in every `import torch`, so it loads nothing else."""

from typing import Any

NAME = "allhands"


def register() -> None:
    """Makes "allhands" a backend name. The package's entry points call this."""
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: object) -> Any:
    from ._backend import create

    return create(options)
