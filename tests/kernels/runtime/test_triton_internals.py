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


KEYS = """
import importlib, os, pkgutil, sys
os.environ["TRITON_INTERPRET"] = "0"
import triton, ottava.kernels
from ottava.kernels.runtime.triton_internals import hash_callees_first

modules = [found.name for found in pkgutil.walk_packages(ottava.kernels.__path__, "ottava.kernels.")]
keys = {}
for module in sorted(modules, reverse=sys.argv[1] == "backwards"):
    for name, kernel in vars(importlib.import_module(module)).items():
        if isinstance(kernel, triton.JITFunction) and name.endswith("_kernel"):
            hash_callees_first(kernel)
            keys[module, name] = kernel.cache_key
            # Triton 3.6 puts constants of one name in the order of their modules' addresses.
            used = {(label, repr(value)) for (label, _), (value, _) in kernel.used_global_vals.items()
                    if isinstance(value, triton.language.constexpr)}
            assert len(used) == len(dict(used)), f"{name} reads two constants of one name: {sorted(used)}"
print(sorted(keys.items()))
"""


@pytest.mark.slow
def test_cache_keys_do_not_depend_on_what_ran_before():
    keys = python("-c", KEYS, "forwards").stdout
    assert "hopper_gemm_kernel" in keys and keys == python("-c", KEYS, "backwards").stdout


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
