"""CUDA graphs for the CPU: a capture notes each op, and a replay repeats them on the same memory, with no Python."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ottava.pytorch.graph import pool
from ottava.pytorch.runtime import internals


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.empty_like.default:  # a real capture computes nothing, so it can start from garbage
            return args[0].clone()
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.ops.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.ops:
            for target, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs))):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.data.copy_(value)

    def register_generator_state(self, generator):
        pass


def install(patch):
    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=lambda graph, handle, stream, capture_error_mode: graph,
        stream=contextlib.nullcontext,
        **dict.fromkeys(("is_available", "graph_pool_handle", "Stream", "synchronize"), object),
    )
    patch.setattr(pool, "torch", SimpleNamespace(cuda=cuda))
    patch.setattr(internals, "unobserved", lambda function, *args: function(*args))
    patch.setattr(internals, "borrowed", torch.Tensor.untyped_storage)
