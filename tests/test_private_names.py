"""The private names of torch and Triton stay in the files that are made for them, and no import needs torch's."""

import ast
import functools
from pathlib import Path

import pytest
import torch
from support.programs import python
from torch.distributed.tensor import DTensor

import ottava
from ottava.pytorch.runtime import internals

SOURCE = Path(ottava.__file__).parent
HOMES = {"pytorch/runtime/internals.py", "kernels/runtime/device.py", "kernels/runtime/triton_internals.py"}
LIBRARIES = ("torch", "triton")
DOCUMENTED = ("_foreach_",)
INHERITED = "self._parameters"  # a module reads its own on every call, where a function in between would cost time


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", *DOCUMENTED)) and name != "_"


@functools.cache
def private_members():
    """The private attributes of the torch objects that Ottava handles, and of torch's operators."""
    optimizer = torch.optim.SGD([torch.zeros(1)])
    objects = torch.Tensor, DTensor, torch.nn.Module(), torch.nn.parallel.DistributedDataParallel, optimizer
    names = {name for each in (*objects, torch.ops.aten.add.Tensor) for name in dir(each)}
    names |= {"_module_parameters", "_untyped_storage", "_fsdp_flattened"}
    return set(filter(is_private, names)) - {"_tags"}  # an operator has that one, but so have Ottava's modules


def private_names(source):
    """The line and the name of each use. A subclass may define a private hook, and call that of `super()`."""
    nodes, found = list(ast.walk(ast.parse(source))), set()
    imported = {"aten"}  # the local names for parts of the libraries
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] in LIBRARIES:
                imported.add(alias.asname or alias.name.split(".")[0])
                found |= {(node.lineno, part) for part in path if is_private(part)}
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        root = ast.unparse(owner).split(".")[0]
        inherited = root == "super()" or ast.unparse(node) == INHERITED
        if is_private(name) and not inherited and (root in imported or name in private_members()):
            found.add((node.lineno, name))
    return sorted(found)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C.f()", ["_C"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("import torch.distributed as dist\ndist._new", ["_new"]),
        ("from triton._C import ir", ["_C"]),
        ("x._version, getattr(x, '_local_tensor', x)", ["_local_tensor", "_version"]),
        ("import torch\ntorch._foreach_copy_(a, b), super()._apply(f), record._replace(a=1), self._own", []),
    ],
)
def test_the_search_finds_private_names(source, names):
    assert [name for _, name in private_names(source)] == names


def test_private_names_stay_in_their_files():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    assert set(files) > HOMES
    strays = [
        f"{file}:{line} {name}"
        for file, path in sorted(files.items())
        if file not in HOMES
        for line, name in private_names(path.read_text())
    ]
    assert not strays, "\n".join(["put these behind functions of internals.py:", *strays])


def test_each_lazy_name_exists_and_is_then_a_global():
    assert set(internals._IN_TORCH) == set(internals.__annotations__)
    for name in internals._IN_TORCH:
        assert getattr(internals, name) is vars(internals)[name]


WITHOUT_SOME_NAMES = """
import torch, torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp
del torch._C._dynamo.guards._reinterpret_tensor, torch._C._dynamo.guards._empty_strided_cuda, torch._C._DisableAutocast
del torch._scaled_mm, torch.optim.Optimizer._process_value_according_to_param_policy
import ottava.pytorch
"""


def test_the_import_outlives_names_that_move():
    python("-c", WITHOUT_SOME_NAMES)
