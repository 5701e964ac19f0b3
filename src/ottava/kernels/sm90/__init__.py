"""What the Gluon kernels for Hopper share. Each module needs Triton, and is imported on first use."""

import functools

from ottava.kernels import submodule

__getattr__ = functools.partial(submodule, __name__)
