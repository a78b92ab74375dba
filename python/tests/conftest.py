import os

# Ranks are forked from this process, so it must not start threads.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest

# DDP and the optimizers import this, and once is quicker than once in every rank.
import torch._dynamo  # noqa: F401

pytest.register_assert_rewrite("ranks")
