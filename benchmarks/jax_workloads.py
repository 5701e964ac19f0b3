"""Times the JAX side against plain JAX, forward and backward, and checks its targets. It needs an NVIDIA GPU.

    python benchmarks/jax_workloads.py [--only mlp] [--autotune] [--hlo FOLDER]

The programs of a group take turns at random, so that they share the card's clocks. All are compiled alike: with
cuBLASLt's first choice for each GEMM, or under `--autotune` with XLA's defaults, which take minutes.
`--hlo` saves each program.
"""

import argparse
import functools
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from turns import medians

import ottava
from ottava.common.recipe import RECIPES
from ottava.jax.attention import SequenceDescriptor, fused_attn
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.quantize import QuantizerSet

TOKENS, HIDDEN, FFN = 16384, 4096, 14336  # Llama 3 8B
BATCH, LENGTH = 2, 8192
HEADS = {128: (32, 8), 256: (16, 4)}
SEGMENTS = [[300, 1200, 100, 4400, 2192], [808, 7384]]
ROUNDS, CALLS = 15, 3
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Program(NamedTuple):
    function: object
    arguments: tuple
    speedup: float = 0.0  # the least that it must reach over the group's first program
    comparable: bool = True  # it computes what the first program does
    backend: str | None = None  # of attention, to force


@functools.partial(jax.jit, static_argnums=2)
def normal(seed, scale, shape):
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def rand(seed, *shape, scale=1.0):
    return normal(seed, scale, shape)


def plain_mlp(x, gamma, first, second):
    wide = x.astype(jnp.float32)
    normalized = (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * gamma).astype(x.dtype)
    gate, up = jnp.unstack(jnp.tensordot(normalized, first, 1), axis=1)
    return (jax.nn.silu(gate) * up) @ second


def our_mlp(x, gamma, first, second, quantizers):
    options = {"activation_type": ("silu", "linear"), "quantizer_sets": quantizers}
    return layernorm_mlp(x, gamma, None, (first, second), (None, None), "rmsnorm", **options)


def mlp():
    kernels = rand(1, HIDDEN, 2, FFN, scale=HIDDEN**-0.5), rand(2, FFN, HIDDEN, scale=FFN**-0.5)
    arguments = rand(0, TOKENS, HIDDEN), 1 + rand(3, HIDDEN, scale=0.1), *kernels
    programs = {"plain BF16": Program(plain_mlp, arguments)}
    for name in ("bf16", "current", "delayed", "rowwise", "mxfp8"):
        quantizers = [QuantizerSet.create(RECIPES[name]()) for _ in range(2)]
        programs[name] = Program(our_mlp, (*arguments, quantizers), 1.45 if name == "current" else 0.0)
    return programs


def our_attention(q, k, v, descriptor=None, bias=None, dropout=0.0, window=None):
    mask, layout = ("causal", "bshd_bshd_bshd") if descriptor is None else ("padding_causal", "thd_thd_thd")
    settings = "no_bias" if bias is None else "post_scale_bias", mask, layout, "vanilla", q.shape[3] ** -0.5, dropout
    return fused_attn((q, k, v), bias, descriptor, jax.random.key(0), *settings, True, window_size=window)


def packed(most):
    """With room for `most` segments in a row."""
    lengths = np.array([row + [-1] * (most - len(row)) for row in SEGMENTS])
    offsets = np.array([[0, *np.cumsum(row)] + [-1] * (most - len(row)) for row in SEGMENTS])
    return SequenceDescriptor.from_seqlens_and_offsets(jnp.asarray(lengths), jnp.asarray(offsets))


def attention(dim):
    heads, groups = HEADS[dim]
    arguments = tuple(rand(seed, BATCH, LENGTH, count, dim) for seed, count in enumerate((heads, groups, groups)))
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    segmented = *arguments, packed(max(map(len, SEGMENTS)))
    return {
        "jax.nn on cuDNN": Program(theirs, arguments),
        "BSHD": Program(our_attention, arguments, 1 / 1.03),
        "THD": Program(our_attention, segmented, 1.0, comparable=False),
        "BSHD, forced": Program(our_attention, arguments, backend="pallas"),
        "THD, forced": Program(our_attention, segmented, comparable=False, backend="pallas"),
        "dropout": Program(functools.partial(our_attention, dropout=0.1), arguments, comparable=False),
    }


GROUPS = {"mlp": mlp, **{f"attention-d{dim}": functools.partial(attention, dim) for dim in HEADS}}


def compiled(program, options):
    """Both passes, ready to call; the program's text; and the backends that were chosen."""

    def step(grad, *arguments):
        out, pullback = jax.vjp(program.function, *arguments)
        return out, *(x for x in jax.tree.leaves(pullback(grad)) if x.dtype != jax.dtypes.float0)

    arguments = rand(9, *program.arguments[0].shape), *program.arguments
    forced = {} if program.backend is None else dict.fromkeys(("attention", "attention_grad"), program.backend)
    with ottava.explain() as report, ottava.force(**forced):
        executable = jax.jit(step).lower(*arguments).compile(options)
    return functools.partial(executable, *arguments), executable.as_text(), {each.backend for each in report}


def milliseconds(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) * 1e3 / CALLS


def fp8_gemms(text):
    """cuBLASLt's FP8 calls, and the dots of fusions whose operands are both FP8."""
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    dots = re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text)
    fused = sum(all(types.get(operand, "").startswith("f8") for operand in pair) for pair in dots)
    return text.count('custom_call_target="__cublas$lt$matmul$f8"') + fused


@jax.jit
def distance(got, want):
    """The largest relative error among the output and the gradients."""
    norm = lambda x: jnp.linalg.norm(x.astype(jnp.float32).ravel())
    return jnp.stack([norm(a.astype(jnp.float32) - b) / norm(b) for a, b in zip(got, want)]).max()


def run(group, options, folder):
    """Prints a line for each program, and returns the number of targets that were missed."""
    programs = GROUPS[group]()
    calls, texts, backends = zip(*(compiled(program, options) for program in programs.values()))
    errors = [distance(call(), calls[0]()) for call in calls]
    times, missed = medians([functools.partial(milliseconds, call) for call in calls], ROUNDS), 0
    for (name, program), text, chosen, error, taken in zip(programs.items(), texts, backends, errors, times):
        speedup, count = times[0] / taken, fp8_gemms(text)
        met = speedup >= program.speedup and (name != "current" or count == 6)
        notes = [*sorted(chosen), *[f"{count} FP8 GEMMs"] * (count > 0), *[f"error {error:.1e}"] * program.comparable]
        notes += [f"target {program.speedup:.2f}x {'met' if met else 'MISSED'}"] * (program.speedup > 0)
        print(f"{group:16}{name:17}{taken:8.2f} ms {speedup:5.2f}x   {', '.join(notes)}", flush=True)
        missed += not met
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{group}-{name.replace(' ', '-')}.txt").write_text(text)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help=f"a part of the names {', '.join(GROUPS)}")
    parser.add_argument("--autotune", action="store_true")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error(f"JAX runs on the {jax.default_backend()} here; install its CUDA plugin on a machine with a GPU")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    options = {} if arguments.autotune else UNTUNED
    return int(sum(run(group, options, arguments.hlo) for group in GROUPS if arguments.only in group) > 0)


if __name__ == "__main__":
    sys.exit(main())
