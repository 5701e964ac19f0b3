"""Triton's private names are bound on first use, and then cost a launch no Python."""

import functools

import pytest
import torch
from support.programs import python

pytest.importorskip("triton")

WITHOUT_THE_NAME = """
import triton.language, triton._C.libtriton
del triton._C.libtriton.native_specialize_impl
import ottava.kernels.quantize.cast
"""


KEY_OF_THE_LAST = """
import os, sys
os.environ["TRITON_INTERPRET"] = "0"
from ottava.kernels.quantize import cast, grouped_cast
from ottava.kernels.runtime.triton_internals import hash_callees_first
for name in sys.argv[1:]:
    kernel = {"dense": cast.cast_kernel, "grouped": grouped_cast.grouped_cast_kernel}[name]
    hash_callees_first(kernel)
print(kernel.cache_key)
"""


@pytest.mark.slow
def test_a_kernels_cache_key_does_not_depend_on_what_ran_before():
    assert python("-c", KEY_OF_THE_LAST, "dense").stdout == python("-c", KEY_OF_THE_LAST, "grouped", "dense").stdout


def test_kernels_import_without_a_private_name():
    python("-c", WITHOUT_THE_NAME)


def test_signatures_tell_dtypes_alignment_and_special_integers_apart():
    from ottava.kernels.runtime import triton_internals

    def signature(*args):
        return triton_internals.specialize(args, False, True, True)

    x = torch.empty(64)
    assert signature((x, 32), 5) == signature((x[4:], 48), 7)
    assert len({signature(*args) for args in ((x, 32), (x[1:], 32), (x.half(), 32), (x, 1), (x, 3))}) == 5
    assert isinstance(triton_internals.specialize, functools.partial)
