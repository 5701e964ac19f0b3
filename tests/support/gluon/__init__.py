"""A model of Hopper that runs our Gluon kernels on the CPU, on top of Triton's interpreter.

It checks what a kernel computes, and how its warps and programs wait for each other. A deadlock, a missing fence, a
stage that is released too early, and a TMA copy outside its tensor each raise a `Fault`.

It knows nothing of layouts, of registers, or of the threads inside a partition, and its sums are exact to FP32.
So it finds no fault of the compiler, and a kernel that passes here must still run on a GPU.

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


def install(monkeypatch, seed=0):
    """Make the CPU look like a small H100 without cuDNN. `seed` picks the order in which warps run."""
    interpreter.install(monkeypatch)
    hardware = GPUS[90]._replace(processors=PROCESSORS, cudnn=())
    monkeypatch.setitem(device.hardware_by_device, torch.device("cpu"), hardware)
    monkeypatch.setattr(torch.Tensor, "new_empty", _new_unset)
    language.install(monkeypatch)
    order, plain_launch = random.Random(seed), launch.Launch.__call__

    def call(self, on_device, grid, *args):
        if language.is_gluon(self.kernel) or any(map(memory.is_descriptor, args)):
            _launch(self, grid, args, order)
        else:
            plain_launch(self, on_device, grid, *args)

    monkeypatch.setattr(launch.Launch, "__call__", call)


def _new_unset(like, *shape, **options):
    """`new_empty`, full of NaN. A GPU's pool hands out whatever its last user left, where the CPU often has zeros."""
    x = torch._C.TensorBase.new_empty(like, *shape, **options)
    x.untyped_storage().fill_(0xFF)
    return x


def _launch(bound, grid, args, order):
    (programs,) = grid
    kernel = functools.partial(bound.kernel, *map(_argument, args), *bound.constants)
    with interpreter.interpreting(language.call):
        warps.run_grid(kernel, programs, PROCESSORS, bound.keywords.get("num_warps", 4), order)


def _argument(value):
    return memory.Descriptor(value) if memory.is_descriptor(value) else triton_interpreter._implicit_cvt(value)
