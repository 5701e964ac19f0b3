"""Attention kernels. Each module but `records` needs Triton, and is imported on first use."""

import functools

from ottava.kernels import submodule

__getattr__ = functools.partial(submodule, __name__)
