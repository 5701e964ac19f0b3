"""Times the JAX side against plain JAX, forward and backward, and checks its targets. It needs an NVIDIA GPU.

    python benchmarks/jax_workloads.py [--only mlp] [--autotune] [--hlo FOLDER]

The programs of a group take turns at random, so that they share the card's clocks. All are compiled alike: with
cuBLASLt's first choice for each GEMM, or under `--autotune` with XLA's defaults, which take minutes.
The memory is what a program needs beside its arguments and results. `--hlo` saves each program.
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
from ottava.jax.dense import grouped_dense
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.quantize import QuantizerSet

TOKENS, HIDDEN, FFN = 16384, 4096, 14336  # Llama 3 8B
BATCH, LENGTH = 2, 8192
HEADS = {128: (32, 8), 256: (16, 4)}
SEGMENTS = [[300, 1200, 100, 4400, 2192], [808, 7384]]
# By the number of experts: rows, inputs and outputs. The first linears of DeepSeek-V3 and of Qwen3 30B.
EXPERTS = {32: (32768, 7168, 4096), 128: (32768, 2048, 1536)}
ROUNDS = 15
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Program(NamedTuple):
    function: object
    arguments: tuple
    speedup: float = 0.0  # the least that it must reach over the group's first program
    comparable: bool = True  # it computes what the first program does
    forced: tuple = ()  # pairs of an op and a backend
    calls: int = 3  # in a round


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
    pallas = ("attention", "pallas"), ("attention_grad", "pallas")
    return {
        "jax.nn on cuDNN": Program(theirs, arguments),
        "BSHD": Program(our_attention, arguments, 1 / 1.03),
        "THD": Program(our_attention, segmented, 1.0, comparable=False),
        "BSHD, forced": Program(our_attention, arguments, forced=pallas),
        "THD, forced": Program(our_attention, segmented, comparable=False, forced=pallas),
        "dropout": Program(functools.partial(our_attention, dropout=0.1), arguments, comparable=False),
    }


def evenly(x, kernel, sizes):
    """One batched GEMM, as if all experts had as many rows: the most that uneven ones can hope for."""
    return (x.reshape(len(kernel), -1, x.shape[1]) @ kernel).reshape(len(x), -1)


def experts(count):
    """The busiest expert has five times the rows of the idlest. `ragged_dot` needs 32 GiB."""
    (rows, inputs, outputs), rng = EXPERTS[count], np.random.default_rng(0)
    load = rng.random(count) + 0.25
    sizes = jnp.asarray(rng.multinomial(rows, load / load.sum()), jnp.int32)
    arguments = rand(0, rows, inputs), rand(1, count, inputs, outputs, scale=inputs**-0.5), sizes
    in_fp8 = functools.partial(grouped_dense, quantizer_set=QuantizerSet.create(RECIPES["current"]()))
    return {
        "lax.ragged_dot": Program(jax.lax.ragged_dot, arguments, calls=1),
        "grouped_dense": Program(grouped_dense, arguments, 1 / 1.1),
        "xla, forced": Program(grouped_dense, arguments, forced=(("grouped_gemm", "xla"),)),
        "current": Program(in_fp8, arguments),
        "even, batched": Program(evenly, arguments, comparable=False),
    }


GROUPS = {
    "mlp": mlp,
    **{f"attention-d{dim}": functools.partial(attention, dim) for dim in HEADS},
    **{f"experts-{count}": functools.partial(experts, count) for count in EXPERTS},
}


def compiled(program, options):
    """The executable of both passes, its arguments, and the backends that were chosen."""

    def step(grad, *arguments):
        out, pullback = jax.vjp(program.function, *arguments)
        return out, *(x for x in jax.tree.leaves(pullback(grad)) if x.dtype != jax.dtypes.float0)

    with ottava.explain() as report, ottava.force(**dict(program.forced)):
        arguments = rand(9, *jax.eval_shape(program.function, *program.arguments).shape), *program.arguments
        executable = jax.jit(step).lower(*arguments).compile(options)
    return executable, arguments, {each.backend for each in report}


def milliseconds(call, count):
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) * 1e3 / count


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
    executables, arguments, backends = zip(*(compiled(program, options) for program in programs.values()))
    calls = [functools.partial(executable, *given) for executable, given in zip(executables, arguments)]
    want = calls[0]()
    errors = [distance(call(), want) for call in calls]
    timers = [functools.partial(milliseconds, call, each.calls) for call, each in zip(calls, programs.values())]
    times, missed = medians(timers, ROUNDS), 0
    for (name, program), executable, chosen, error, taken in zip(
        programs.items(), executables, backends, errors, times
    ):
        text, scratch = executable.as_text(), executable.memory_analysis().temp_size_in_bytes / 2**20
        speedup, count = times[0] / taken, fp8_gemms(text)
        met = speedup >= program.speedup and (name != "current" or count == 6)
        notes = [*sorted(chosen), *[f"{count} FP8 GEMMs"] * (count > 0), *[f"error {error:.1e}"] * program.comparable]
        notes += [f"target {program.speedup:.2f}x {'met' if met else 'MISSED'}"] * (program.speedup > 0)
        print(f"{group:16}{name:17}{taken:8.2f} ms {speedup:6.2f}x {scratch:6.0f} MiB   {', '.join(notes)}", flush=True)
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
