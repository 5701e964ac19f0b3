"""GEMMs: calls of cuBLASLt, portable kernels, and Hopper's kernel with its epilogues.

Each module but `cublaslt` needs Triton, and is imported on first use.
"""

import functools

from ottava.kernels import submodule

__getattr__ = functools.partial(submodule, __name__)
