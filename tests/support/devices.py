"""This module lists the devices to parametrize over. The CUDA case is skipped without a GPU."""

import pytest

# scripts/gpu collects only the files that import from this module.
cuda = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]
