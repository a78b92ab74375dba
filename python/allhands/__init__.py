"""A torch.distributed backend that never hangs and is never silently wrong.

Once this is installed, `torch.distributed.init_process_group("allhands")` works with no import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._evaluation import Metrics, ShardSampler
    from ._hook import fp16_compress_hook
    from ._native import Error, __version__
    from ._pool import Pool, Worker
    from ._world import init, local_main_first, main_first, solo

__all__ = [
    "Error",
    "Metrics",
    "Pool",
    "ShardSampler",
    "Worker",
    "__version__",
    "fp16_compress_hook",
    "init",
    "local_main_first",
    "main_first",
    "solo",
]

# Loaded on first use: `import torch` imports this package, and the command must not import torch.
_HOMES = {
    "._evaluation": ["Metrics", "ShardSampler"],
    "._hook": ["fp16_compress_hook"],
    "._native": ["Error", "__version__"],
    "._pool": ["Pool", "Worker"],
    "._world": ["init", "local_main_first", "main_first", "solo"],
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
