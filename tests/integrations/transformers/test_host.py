"""What a step of a converted model asks of the host: reads from the device, and compiles."""

import collections
import contextlib
import copy
import random
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ottava

pytest.importorskip("transformers")

from support.models import FUSED, assert_close, build, pair, tokens, trained

FORMS = "plain", "padded", "padded with positions", "packed", "packed with bounds"
aten = torch.ops.aten


def batch(form, device, rows=3, length=19):
    """Packed rows have two documents each. Collators that flatten a batch add the bounds to the positions."""
    ids = tokens(device, rows, length)
    inputs, places = {"input_ids": ids, "labels": ids}, torch.arange(length, device=device)
    cuts = torch.randint(2, length - 1, (rows, 1), device=device)
    if form == "padded with positions":
        inputs["position_ids"] = places.expand(rows, -1)
    if form.startswith("padded"):
        inputs |= {"attention_mask": (places < cuts).long(), "labels": ids.where(places < cuts, -100)}
    if form.startswith("packed"):
        inputs["position_ids"] = positions = places.where(places < cuts, places - cuts)
    if form == "packed with bounds":
        bounds = torch.tensor([*(positions.flatten() == 0).nonzero(), ids.numel()], dtype=torch.int32, device=device)
        longest = int(bounds.diff().max())
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return inputs


class OperatorReads(TorchDispatchMode):
    """Operators whose result, or its shape, takes values to the host. Ours count as kernels, and are not entered."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten.index.Tensor, aten.index_put_.default):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        self.reads += [op] * reads
        with torch._C.DisableTorchFunction():
            return op(*args, **kwargs or {})


class MethodReads(TorchFunctionMode):
    """On the CPU, these reach no operator."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.reads += [function] * (function in (torch.Tensor.tolist, torch.Tensor.cpu))
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def reads_by_torch():
    with OperatorReads(reads := []), MethodReads(reads):
        yield reads


@contextlib.contextmanager
def waits_for_cuda():
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        try:
            yield (waits := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("counter", [reads_by_torch, pytest.param(waits_for_cuda, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("kind", "recipe"), [("llama", "delayed"), ("gemma3_text", "bf16"), ("qwen3_moe", "block")])
def test_a_step_reads_no_more_than_with_sdpa(device, kind, recipe, form, counter):
    theirs = build(kind, device).bfloat16()
    theirs.set_attn_implementation("sdpa")
    theirs.set_experts_implementation("batched_mm")  # which reads nothing on any device
    ours, inputs, counts = copy.deepcopy(theirs), batch(form, device), []
    ottava.convert(ours, recipe, min_features=1)
    for model in ours, theirs:
        for _ in range(2):  # the first step may compile and try kernels
            with counter() as reads:
                model(**inputs).loss.backward()
        counts.append(reads)
    assert counts[1] and len(counts[0]) <= len(counts[1]), counts


@pytest.mark.parametrize("counter", [reads_by_torch, pytest.param(waits_for_cuda, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["plain", "packed with bounds"])
@pytest.mark.parametrize("kind", FUSED)
def test_a_step_reads_nothing_where_the_host_knows_the_mask(device, kind, form, counter):
    model, inputs = pair(kind, device)[0].bfloat16(), batch(form, device)
    for _ in range(2):
        with counter() as reads:
            model(**inputs).loss.backward()
    assert reads == []


@pytest.mark.parametrize("implementation", ["ottava", "sdpa"])
def test_bounds_beside_positions_keep_documents_apart_under_any_attention(device, implementation):
    (ours, theirs), inputs = pair("gemma3_text", device), batch("packed with bounds", device)
    ours.set_attn_implementation(implementation)
    assert_close(trained(ours, **inputs), trained(theirs, **inputs))


def shapes(seed, longest):
    """A hundred pairs of rows and length."""
    return random.Random(seed).sample([(rows, length) for rows in range(1, 5) for length in range(5, longest)], 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe", "form"),
    [("llama", "current", "plain"), ("qwen3_moe", "block", "padded"), ("gpt_oss", "bf16", "packed")],
)
def test_a_hundred_shapes_make_few_graphs(device, kind, recipe, form):
    """With `fullgraph`, Dynamo raises at its limit of eight. A batch of one row is a special case to it."""
    torch.compiler.reset()
    (eager, _), graphs = pair(kind, device, recipe, mlp_only_layers=[]), []
    compiled = copy.deepcopy(eager)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in compiled.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    for rows, length in shapes(0, 40):
        got = trained(compiled, **(inputs := batch(form, device, rows, length)))
    assert len(graphs) <= 4 * len(set(getattr(eager.config, "layer_types", None) or [None]))
    assert_close(got, trained(eager, **inputs))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "recipe"), [("llama", "current"), ("qwen3_moe", "block")])
def test_a_hundred_shapes_compile_few_kernels(device, monkeypatch, kind, recipe):
    """A kernel may have a few forms for each kind of batch. A token count in its key would give it a hundred."""
    from ottava.kernels.runtime import triton_internals

    forms, compiled_for = collections.defaultdict(set), triton_internals.compiled_for

    def counted(kernel, *arguments):
        forms[kernel.__name__].add((compiled := compiled_for(kernel, *arguments)).hash)
        return compiled

    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "moe_intermediate_size": 128}
    model = pair(kind, device, recipe, initializer_range=0.02, **sizes)[0].bfloat16()
    monkeypatch.setattr(triton_internals, "compiled_for", counted)
    totals = []
    for seed in 0, 1:
        for step, shape in enumerate(shapes(seed, 600)):
            model(**batch(("plain", "padded", "packed")[step % 3], device, *shape)).loss.backward()
        totals.append(sum(map(len, forms.values())))
    by_kernel = {name: len(hashes) for name, hashes in forms.items()}
    assert totals[0] and totals[1] - totals[0] <= 10, (totals, by_kernel)  # a hundred further shapes add next to none
