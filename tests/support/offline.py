"""Compile the kernels that a piece of code would launch, for any GPU, without one.

    with compiling(90) as built:
        layer(torch.empty(..., device="meta")).sum().backward()
    print(*built, sep="\\n")

Triton's interpreter must be off, so tests do this in a process of its own.
"""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from ottava.kernels.runtime import device, launch
from support.hardware import GPUS


@dataclass(frozen=True)
class Built:
    """One compiled kernel. With warp specialization, `registers` is the count at entry."""

    name: str
    constants: dict
    registers: int
    stack: int  # bytes of local memory a thread, which spills need
    shared: int
    asm: dict

    def sass(self):
        return _inspect(self.asm["cubin"], triton.knobs.nvidia.nvdisasm.path, "-c")

    def product_loops(self):
        """The SASS of each innermost loop that has a wgmma. Branches back from after the last EXIT are retries."""
        text = self.sass().rpartition("EXIT")[0]
        labels = {found[1]: found.start() for found in re.finditer(r"^(\.L_x_\d+):", text, re.MULTILINE)}
        jumps = [(labels.get(found[1], len(text)), found.end()) for found in re.finditer(r"BRA.*\((\.L_x_\d+)\)", text)]
        loops = [(start, end) for start, end in jumps if "GMMA" in text[start:end]]
        return [text[a:b] for a, b in loops if not any(a <= c and d <= b for c, d in set(loops) - {(a, b)})]

    def loses_codes(self):
        """Whether ptxas widens the stack pointer in place of FP8 codes, as 12.8 does if they are also stored."""
        return re.search(r"UNPACK_B R\d+, R1\b", self.sass()) is not None

    def idle_barriers(self):
        """The barriers that are initialized, but that no warp partition gets. Other buffers are laid over those."""
        before, found, after = self.asm["ttgir"].partition("ttg.warp_specialize(")
        names = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", before) if found else []
        return [name for name in names if not re.search(rf"{name}\b", after.partition("partition0")[0])]

    def __str__(self):
        return f"{self.name}: {self.registers} registers, {self.stack} B stack, {self.shared} B shared"


def _inspect(cubin, *command):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout


def compile_kernel(kernel, capability, args, keywords):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(backend, keywords, *bind(*args, **keywords))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *specialization)
    return triton.compile(source, target=target, options=options.__dict__)


@contextlib.contextmanager
def compiling(capability):
    """Meta tensors pose as being on that GPU, and each launch compiles its kernel. Yields the list of `Built`."""
    built, seen = [], set()

    def call(self, _device, grid, *args):
        compiled = compile_kernel(self.kernel, capability, args, self.keywords)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            usage = _inspect(compiled.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
            registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
            built.append(Built(compiled.name, self.keywords, registers, stack, compiled.metadata.shared, compiled.asm))

    pretending = mock.patch.dict(device.hardware_by_device, {torch.device("meta"): GPUS[capability]})
    with pretending, mock.patch.object(launch.Launch, "__call__", call):
        yield built
