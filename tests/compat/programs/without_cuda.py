"""Megatron-Core names CUDA everywhere. Importing this points those names at the CPU, and changes nothing else."""

import contextlib
import importlib

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.device and "cuda" in str(args):
            return CPU
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.Tensor.type and len(args) == 1:
            return func(*args).replace("torch.", "torch.cuda.")
        kwargs = {
            key: "cpu" if key == "device" and "cuda" in str(value) else value for key, value in (kwargs or {}).items()
        }
        return func(*args, **kwargs)


class Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


class TorchWithOneDevice:
    """For a module that calls `torch.device("cuda", current_device())`, which fails before `OnCpu` is asked."""

    def __getattr__(self, name):
        return (lambda *args: CPU) if name == "device" else getattr(torch, name)


def finished(collective):
    """`collective`, done by the time that it returns. Megatron counts on streams to order those it does not await."""

    def run(*args, **options):
        if (work := collective(*args, **options)) is not None:
            work.wait()
        return work

    return run


def mesh_on_cpu(*args, device_type, original=DeviceMesh.from_group, **options):
    return original(*args, device_type="cpu", **options)


OnCpu().__enter__()
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cpu.synchronize
torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream = Stream, torch.cpu.stream, Stream
torch.cuda.Event, torch.cuda.is_current_stream_capturing = torch.cpu.Event, lambda: False
torch.cuda.manual_seed = torch.default_generator.manual_seed
torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
torch.cuda.default_generators = {"cpu": torch.default_generator}
torch.cuda._lazy_call = lambda function, **options: function()
# Gloo would cast the FP8 and BF16 buckets of a coalesced all-gather to one dtype.
torch.distributed._coalescing_manager = lambda *args, **options: contextlib.nullcontext(torch.cpu.Event())
for name in ("all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor"):
    setattr(torch.distributed, name, finished(getattr(torch.distributed, name)))
DeviceMesh.from_group = staticmethod(mesh_on_cpu)
importlib.import_module("megatron.core.models.common.embeddings.rotary_pos_embedding").torch = TorchWithOneDevice()
torch.compiler.set_stance("force_eager")  # Dynamo cannot trace with these names changed
