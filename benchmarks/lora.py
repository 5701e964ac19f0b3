"""Times a LoRA step of a Llama of 8B's size: with PEFT in BF16, and with the frozen weights stored in FP8.

python lora.py [--recipe current] [--tokens 8192] [--fp32-adapters]

The weights are random. One model serves all rows, and is converted further for each. `--tiny` is a dry run for a CPU.
"""

import argparse
import statistics
import time
from collections import Counter

import peft
import torch
import transformers
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import ottava

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
LLAMA_8B, TINY = (4096, 14336, 32, 32, 8, 128256), (256, 256, 1, 2, 1, 256)
SEQUENCE = 2048


def build(options):
    config = transformers.LlamaConfig(**dict(zip(SIZES, TINY if options.tiny else LLAMA_8B)), use_cache=False)
    lora = peft.LoraConfig(r=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(model, lora, autocast_adapter_dtype=options.fp32_adapters).train()


def timed(step):
    """Milliseconds until the host has queued the step, and until the device has finished it."""
    start = time.perf_counter()
    step()
    queued = time.perf_counter()
    if CUDA:
        torch.cuda.synchronize()
    return 1e3 * (queued - start), 1e3 * (time.perf_counter() - start)


def print_kernels(step, count):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        timed(step)
    times, calls = Counter(), Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            name = event.name.removeprefix("void ").replace("at::native::", "")[:100]
            times[name] += event.device_time / 1e3
            calls[name] += 1
    print(f"  {times.total():7.1f} ms {calls.total():5}  all kernels")
    for name, milliseconds in times.most_common(count):
        print(f"  {milliseconds:7.1f} ms {calls[name]:5}  {name}")


def measure(label, model, tokens, options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=CUDA)
    losses = []

    def step():
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    resting = torch.cuda.memory_allocated() if CUDA else 0
    for _ in range(3):
        timed(step)
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    host, total = map(statistics.median, zip(*(timed(step) for _ in range(options.steps))))
    line = f"{label}: {total:.1f} ms a step (host {host:.1f}), {1e3 * tokens.numel() / total:,.0f} tokens/s"
    if CUDA:
        line += f", weights {resting / 2**30:.1f} GiB, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    print(f"{line}, first loss {losses[0]:.3f}", flush=True)
    if CUDA and options.kernels:
        print_kernels(step, options.kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", nargs="+", default=["block"], choices=["block", "current", "delayed"])
    parser.add_argument("--tokens", type=int, default=2 * SEQUENCE, help="in a step")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="to time")
    parser.add_argument("--kernels", type=int, default=12, help="to list for each row")
    parser.add_argument("--fp32-adapters", action="store_true", help="as PEFT makes them unless told otherwise")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    length = min(options.tokens, SEQUENCE)
    if length < 2 or options.tokens % length:
        parser.error(f"--tokens {options.tokens} must be from 2 to {SEQUENCE}, or a multiple of that")

    torch.manual_seed(0)
    model = build(options)
    tokens = torch.randint(model.config.vocab_size, (options.tokens // length, length), device=DEVICE)
    measure("PEFT, BF16", model, tokens, options)
    ottava.convert(model, "bf16")
    measure("Ottava, BF16", model, tokens, options)
    for recipe in options.recipe:
        ottava.convert(model, recipe, frozen_fp8=True)
        measure(f"Ottava, frozen FP8, {recipe}", model, tokens, options)


if __name__ == "__main__":
    main()
