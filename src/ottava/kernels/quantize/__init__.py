"""Casts: the codec, the sources that feed a cast, amaxes, and the update of delayed scales.

Each module needs Triton, and is imported on first use.
"""

import functools

from ottava.kernels import submodule

__getattr__ = functools.partial(submodule, __name__)
