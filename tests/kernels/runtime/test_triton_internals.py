"""Triton's private names are bound on first use, and then cost a launch no Python."""

import functools
import random
from types import SimpleNamespace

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


def test_kept_encodings_give_the_launcher_what_triton_would(monkeypatch):
    import triton
    from triton.backends.nvidia import driver
    from triton.tools.tensor_descriptor import TensorDescriptor

    from ottava.kernels.runtime import triton_internals

    if not triton.__version__.startswith("3.6."):
        pytest.skip("later releases launch through Triton's own Python")

    def fill(address, swizzle, size, dtype, tile, shape, strides, padding):
        encoded.append(address)
        return address, swizzle, size, dtype, tuple(tile), tuple(shape), tuple(strides), padding

    encoded, launches, rng = [], [], random.Random(0)
    utils = SimpleNamespace(fill_tma_descriptor=fill)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
    signature = dict(enumerate(["tensordesc<fp32[4, 4]>", ("i32", "i32"), "constexpr", "tensordesc<fp32[8, 4]>"]))
    common = {"elem_size": 4, "elem_type": 7, "fp4_padded": False}
    layouts = [common | {"swizzle": 0, "block_size": [4, 4]}, common | {"swizzle": 3, "block_size": [8, 4]}]
    theirs = driver.wrap_handle_tensordesc(lambda *args: launches.append(args), signature, layouts)
    ours, x = triton_internals._keeping_encodings(theirs), torch.empty(64, 16)

    def descriptor():
        shape, strides = [rng.choice((8, 12)), 8], [rng.choice((8, 16)), 1]
        return TensorDescriptor(x[rng.randrange(2) :], shape, strides, [4, 4], rng.choice(("zero", "nan")))

    calls = [(*range(13), descriptor(), (1, 2), None, descriptor()) for _ in range(200)]
    for arguments in calls:
        ours(*arguments)
    assert len(encoded) == 2 * 16
    for arguments in calls:
        theirs(*arguments)
    assert launches[:200] == launches[200:]
    assert triton_internals._keeping_encodings(print) is print
