"""A model of Hopper that runs our Gluon kernels on the CPU, on top of Triton's interpreter.

It checks what a kernel computes, and how its warps and programs wait for each other. A deadlock, a missing fence, a
stage that is released too early, and a TMA copy outside its tensor each raise a `Fault`.

A *partition* is the warps that run one function of `gl.warp_specialize`. The model knows nothing of the threads inside
one, of layouts or of registers, and it sums in FP32. A race between the threads of two partitions shows only as a wrong
result, if the order exposes it. So a kernel that passes here must still run on a GPU.

    warps       the partitions of the resident programs, which run one at a time, and their barriers
    memory      shared memory, TMA and wgmma, with the rules for which accesses may overlap
    language    `gl`, and the inline PTX of `kernels/sm90`, in terms of those
"""

import functools
import random

import torch
from triton.runtime import interpreter as triton_interpreter

from ottava.kernels.runtime import device, launch
from support import interpreter
from support.gluon import language, memory, warps
from support.gluon.warps import Fault
from support.hardware import GPUS

__all__ = ["Fault", "install"]

PROCESSORS = 3
_ALLOCATORS = (torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")


def install(monkeypatch, seed=0):
    """Make the CPU look like a small H100 without cuDNN. `seed` picks the order in which warps run."""
    interpreter.install(monkeypatch)
    hardware = GPUS[90]._replace(processors=PROCESSORS, cudnn=())
    monkeypatch.setitem(device.hardware_by_device, torch.device("cpu"), hardware)
    for owner, name in _ALLOCATORS:
        monkeypatch.setattr(owner, name, _filling_with_nan(getattr(owner, name)))
    language.install(monkeypatch)
    order, plain_launch = random.Random(seed), launch.Launch.__call__

    def call(self, on_device, grid, *args):
        if language.is_gluon(self.kernel) or any(map(memory.is_descriptor, args)):
            _launch(self, grid, args, order)
        else:
            plain_launch(self, on_device, grid, *args)

    monkeypatch.setattr(launch.Launch, "__call__", call)


def _filling_with_nan(allocator):
    """A GPU's pool hands out whatever its last user left, where the CPU often has zeros."""

    def allocate(*args, **options):
        x = allocator(*args, **options)
        x.untyped_storage().fill_(0xFF)
        return x

    return allocate


def _launch(bound, grid, args, order):
    (programs,) = grid
    kernel = functools.partial(bound.kernel, *map(_argument, args), *bound.constants)
    with interpreter.interpreting(language.call):
        warps.run_grid(kernel, programs, PROCESSORS, bound.keywords.get("num_warps", 4), order)


def _argument(value):
    return memory.Descriptor(value) if memory.is_descriptor(value) else triton_interpreter._implicit_cvt(value)
