"""Our attention inside transformers' models, against their own eager attention in FP32."""

import contextlib
import copy
import inspect
import pickle
import random

import pytest
import torch
from support.hardware import GPUS
from support.programs import python

import ottava
import ottava.pytorch as te
from ottava.common.recipe import Float8CurrentScaling
from ottava.pytorch.attention import backends, core

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from ottava.integrations.transformers import attention, masks  # noqa: E402

TOKENS, WINDOW, VOCABULARY = 24, 5, 50
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
MIXED = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 8, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 2,
    },
    "llama4_text": {
        "head_dim": 8, "attention_chunk_size": 7, "intermediate_size_mlp": 32, "moe_layers": [],
        "no_rope_layers": [1, 0],
    },
}  # fmt: skip


def build(kind, device, auto=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | changes)
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager").to(device)


def pair(kind, device, **changes):
    """A model with our attention, and the same with eager attention."""
    eager = build(kind, device, **changes)
    ours = copy.deepcopy(eager)
    assert attention.adopt(ours) is None
    return ours, eager


def tokens(device, batch=3, length=TOKENS):
    return torch.randint(2, VOCABULARY, (batch, length), device=device)


def padding(where, device):
    mask = torch.ones(3, TOKENS, dtype=torch.int64, device=device)
    if where in ("left", "both", "holes"):
        mask[0, :7] = mask[1, :1] = 0
    if where in ("right", "both"):
        mask[0, -3:] = mask[2, -9:] = 0
    if where == "holes":
        mask[1, 10:13] = mask[2, 4] = 0
    return mask


def positions(rows, device):
    return torch.stack([torch.cat([torch.arange(length, device=device) for length in row]) for row in rows])


def results(model, logits):
    """`logits`, a loss of them, and all its gradients."""
    loss = logits.log_softmax(-1)[..., 3].mean()
    return logits, loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5)


def problems(report):
    return {decision.problem for decision in report if decision.op == "attention"}


@pytest.mark.parametrize("where", [None, "nowhere", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_padded_batches(device, kind, where):
    (ours, eager), ids, mask = pair(kind, device), tokens(device), where and padding(where, device)
    real = slice(None) if mask is None else mask.bool()
    with ottava.explain() as report:
        got = results(ours, ours(ids, attention_mask=mask).logits[real])
    assert_same(got, results(eager, eager(ids, attention_mask=mask).logits[real]))
    general = where == "holes" or kind == "llama4_text"
    assert problems(report) and any(", mask" in problem for problem in problems(report)) == general


@pytest.mark.parametrize("how", ["positions", "with a cache", "with ones", "bounds", "both"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_packed_batches_match_their_documents(device, kind, how):
    (ours, eager), ids, rows = pair(kind, device), tokens(device, 2), [(9, 1, 14), (20, 4)]
    arguments = {"use_cache": how == "with a cache"}
    if how != "bounds":  # rotary positions are relative, so bounds alone are enough
        arguments["position_ids"] = positions(rows, device)
    if how == "with ones":
        arguments["attention_mask"] = torch.ones_like(ids)
    if how in ("bounds", "both"):
        bounds = torch.tensor([0, 9, 10, 24, 44, 48], dtype=torch.int32, device=device)
        arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 20, "max_length_k": 20}
    with ottava.explain() as report:
        got = results(ours, ours(ids, **arguments).logits.flatten(0, 1))
    documents = ids.flatten().split([length for row in rows for length in row])
    assert_same(got, results(eager, torch.cat([eager(document[None]).logits[0] for document in documents])))
    assert all("packed" in problem and ", mask" not in problem for problem in problems(report))


def test_packed_rows_may_be_padded(device):
    (ours, eager), ids, mask = pair("mistral", device), tokens(device, 1), padding("right", device)[:1]
    got = ours(ids, attention_mask=mask, position_ids=positions([(9, 12, 3)], device)).logits[0, :21]
    assert_same(got, torch.cat([eager(document[None]).logits[0] for document in ids[0, :21].split([9, 12])]))


def test_padding_after_the_text_gets_eager_logits_and_before_it_no_nan(device):
    (ours, eager), ids = pair("llama", device), tokens(device)
    right = padding("right", device)
    assert_same(ours(ids, attention_mask=right).logits, eager(ids, attention_mask=right).logits)
    for model in (ours, pair("gpt_oss", device)[0]):
        for where in ("left", "holes"):
            mask = padding(where, device)
            mask[2] = 0
            logits, _, grads = results(model, model(ids, attention_mask=mask).logits)
            assert all(x.isfinite().all() for x in (logits, *grads))


@pytest.mark.parametrize("seed", range(40))
def test_a_mask_stands_for_the_tensor_of_eager_attention(device, seed):
    """Random bands, caches and padding. The kernels' view of the mask is checked through their output."""
    rng, u = random.Random(seed), masking_utils
    queries, past, window, kv_offset = rng.choice([1, 3, 20]), rng.choice([0, 9]), rng.randint(1, 12), rng.randint(0, 2)
    keys, q_offset = queries + past + rng.choice([0, 0, 6]), past + kv_offset
    function = rng.choice([
        u.causal_mask_function, u.bidirectional_mask_function, u.sliding_window_causal_mask_function(window),
        u.sliding_window_bidirectional_mask_function(window),
        u.or_masks(u.causal_mask_function, lambda b, h, i, j: j < 4),
        u.and_masks(u.causal_mask_function, lambda b, h, i, j: (i + j) % 3 > 0),
    ])  # fmt: skip
    places = torch.arange(q_offset + queries, device=device).expand(2, -1)
    ends = torch.randint(len(places[0]), (2, 2, 1), device=device).sort(0).values
    real = rng.choice([None, (places >= ends[0]) & (places <= ends[1]), torch.rand(places.shape, device=device) < 0.8])
    arguments = {
        "batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": kv_offset, "mask_function": function,
        "q_offset": rng.choice([q_offset, torch.tensor(q_offset, device=device)]), "attention_mask": real,
        "device": places.device,
    }  # fmt: skip
    mask, want = masks.create(**arguments), u.eager_mask(**arguments)
    assert torch.equal(torch.zeros_like(want) + mask, want) and torch.equal(mask[:, :, -1], want[:, :, -1])
    q, k, v = (torch.randn(2, 2, count, 8, device=device) for count in (queries, keys, keys))
    exact = ((q @ k.mT / 8**0.5 + want).softmax(3) * (want == 0)) @ v
    assert_same(attention.forward(torch.nn.Module(), q, k, v, mask)[0], exact.transpose(1, 2))


@pytest.mark.parametrize("length", [3, TOKENS])
def test_kernels_follow_a_table_of_padded_rows(kernel_device, length):
    real = padding("both", kernel_device).bool()
    shape = {"batch_size": 3, "q_length": TOKENS, "kv_length": TOKENS, "device": real.device}
    function = masking_utils.sliding_window_causal_mask_function(length)
    mask = masks.create(**shape, mask_function=function, attention_mask=real)
    leaves = [torch.randn(3, 1, TOKENS, 16, device=kernel_device, requires_grad=True) for _ in range(3)]
    leaves.append(torch.randn(1, device=kernel_device, requires_grad=True))
    found = []
    for backend, given in (("triton", mask), ("reference", mask == 0)):
        with ottava.force(attention=backend, attention_grad=backend):
            out, _ = attention.forward(torch.nn.Module(), *leaves[:3], given, s_aux=leaves[3])
            found.append((out, torch.autograd.grad(out.square().sum(), leaves)))
    assert_same(*found)


@pytest.mark.parametrize("boolean", [False, True])
def test_a_mask_of_four_dimensions(device, boolean):
    (ours, eager), ids = pair("llama", device), tokens(device)
    seen = (torch.rand(3, 1, TOKENS, TOKENS, device=device) < 0.5) | torch.eye(TOKENS, device=device).bool()
    added = torch.where(seen, 0 if boolean else torch.randn(seen.shape, device=device), torch.finfo(torch.float32).min)
    got = results(ours, ours(ids, attention_mask=seen if boolean else added).logits)
    assert_same(got, results(eager, eager(ids, attention_mask=added).logits))


ENCODERS = {
    "bert": (transformers.AutoModelForMaskedLM, {}),
    "modernbert": (transformers.AutoModelForMaskedLM, {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 1}),
    "bart": (
        transformers.AutoModelForSeq2SeqLM,
        {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    ),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2}),
}


@pytest.mark.parametrize("where", [None, "both"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_encoders_cross_attention_and_position_biases(device, kind, where):
    auto, changes = ENCODERS[kind]
    ours, eager = (model.eval() for model in pair(kind, device, auto=auto, **changes))
    arguments = {"input_ids": tokens(device), "attention_mask": where and padding(where, device)}
    real = slice(None) if where is None or eager.config.is_encoder_decoder else arguments["attention_mask"].bool()
    if eager.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = tokens(device, length=19)
    with ottava.explain() as report:
        got = results(ours, ours(**arguments).logits[real])
    assert_same(got, results(eager, eager(**arguments).logits[real]))
    assert problems(report)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 18},
     {"cache_implementation": "static", "prefill_chunk_size": 18}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss", "llama4_text"])
def test_generate(device, kind, options):
    chunks_take_blocks = "block_sequence_ids" in inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if kind == "llama4_text" and "cache_implementation" in options and not chunks_take_blocks:
        pytest.skip("this release of transformers cannot give Llama 4 a static cache")
    ids, mask = tokens(device), padding("left", device)
    options = options | {"max_new_tokens": 3, "use_cache": True, "disable_compile": True, "output_logits": True}
    got, want = (
        model.eval().generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
        for model in pair(kind, device)
    )
    assert_same((got.sequences, got.logits), (want.sequences, want.logits))


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_output_attentions_are_those_of_eager(device, kind):
    ids = tokens(device)
    assert_same(*(model(ids, output_attentions=True).attentions for model in pair(kind, device)))


def test_dropout_drops_in_training_only(device):
    (ours, eager), ids = pair("llama", device, attention_dropout=0.5), tokens(device)
    assert not torch.allclose(ours.train()(ids).logits, ours(ids).logits)
    assert_same(ours.eval()(ids).logits, eager.eval()(ids).logits)


def test_autocast_chooses_the_dtype(device):
    ours, _ = pair("llama", device)
    with ottava.explain() as report, torch.autocast(device.type, torch.bfloat16):
        ours(tokens(device))
    assert problems(report) == {"bfloat16, d=8/8, dense, causal"}


def test_fp8_follows_the_recipe(device):
    model = build("llama", device, head_dim=64).bfloat16()
    for fp8_dpa, skipped, count in (
        ("always", (), 2),
        ("always", set(model.model.layers[0].modules()), 1),
        (False, (), 0),
    ):
        assert attention.adopt(model, Float8CurrentScaling(fp8_dpa=fp8_dpa), skipped) is None
        with ottava.explain() as report:
            model(tokens(device), attention_mask=padding("both", device)).logits.sum().backward()
        assert sum(n for d, n in report.calls.items() if d.op == "attention" and "FP8" in d.problem) == count
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_fp8_follows_prepare_and_autocast_also_in_a_checkpoint(device):
    model, fp8 = build("llama", device, head_dim=64).bfloat16(), Float8CurrentScaling(fp8_dpa="always")
    attention.adopt(model, fp8)
    model.gradient_checkpointing_enable()

    def in_fp8(context):
        with ottava.explain() as report:
            with context:
                logits = model(tokens(device)).logits
            logits.sum().backward()
        return {"FP8" in decision.problem for decision in report if decision.op == "attention"}

    assert in_fp8(contextlib.nullcontext()) == {True} and in_fp8(te.autocast(enabled=False)) == {False}
    ottava.prepare(model, None)
    assert in_fp8(contextlib.nullcontext()) == {False} and in_fp8(te.autocast(recipe=fp8)) == {True}


def batches(device, batch=3, length=TOKENS):
    """The arguments of a plain batch, a padded one, and packed ones without and with their bounds."""
    ids = tokens(device, batch, length)
    mask = (torch.arange(length, device=device) >= torch.arange(batch, device=device)[:, None]).long()
    rows = [(row + 2, length - row - 2) for row in range(batch)]
    extras = {"plain": {}, "padded": {"attention_mask": mask}, "packed": {"position_ids": positions(rows, device)}}
    bounds = torch.tensor([0, *(length for row in rows for length in row)], device=device).cumsum(0).int()
    extras["bounded"] = extras["packed"] | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    extras["bounded"] |= {"max_length_q": max(map(max, rows)), "max_length_k": max(map(max, rows))}
    return {name: {"input_ids": ids} | extra for name, extra in extras.items()}


@pytest.mark.parametrize("form", ["plain", "padded", "packed"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"head_dim": 64}),
        ("qwen3", {"head_dim": 128}),
        ("gemma3_text", MIXED | {"head_dim": 256}),
        ("gpt_oss", {"head_dim": 64}),
        ("deepseek_v3", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}),
    ],
)
def test_an_h100_would_run_its_fastest_kernels_on_the_heads_in_place(device, monkeypatch, kind, changes, form):
    model, calls, given = build(kind, device, **changes).bfloat16(), [], []
    attention.adopt(model)
    run, heads = core.run, attention._heads
    monkeypatch.setattr(core, "run", lambda call, sinks: calls.append(call) or run(call, sinks))
    monkeypatch.setattr(attention, "_heads", lambda *qkv: given.append(qkv) or heads(*qkv))
    model(**batches(device, batch=1 if form == "packed" else 3)[form])
    assert len(calls) == 2
    for call, qkv in zip(calls, given):
        assert [x.data_ptr() for x in call[:3]] == [x.data_ptr() for x in qkv]
        problem, _ = backends.attend.problem(call)
        for op, backward in ((backends.attend, False), (backends.attend_grad, True)):
            assert op.dispatcher.choose(problem._replace(backward=backward), GPUS[90]).name == "hopper"


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    ours, _ = pair("gpt_oss", device)
    plain = copy.deepcopy(ours)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for arguments in batches(device).values():
        for model in (ours, plain):
            model.train()(**arguments).logits.square().mean().backward()
        assert_same(*([parameter.grad for parameter in model.parameters()] for model in (ours, plain)))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "padded", "packed", "bounded"])
def test_compiled_layers_take_new_shapes(device, form):
    torch.compiler.reset()
    ours, _ = pair("gpt_oss", device)
    for layer in ours.model.layers:  # eager experts branch on their data
        layer.mlp.forward = lambda x: (x, None)
    plain, graphs = copy.deepcopy(ours), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    for step, (batch, length) in enumerate([(2, 20), (3, 27), (4, 33), (6, 19), (2, 41)]):
        arguments, compiled = batches(device, batch, length)[form], len(graphs)
        assert_same(*(results(model, model(**arguments).logits) for model in (ours, plain)))
        assert step < 2 or len(graphs) == compiled


@pytest.mark.slow
def test_inductor_with_sinks_and_bounds_but_no_mask(device):
    bounds = torch.tensor([0, 7, 20], dtype=torch.int32, device=device)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(1, 2, 20, 16)] * 3 + [(2,)]]
    module = torch.nn.Module()

    def attend(q, k, v, sinks):
        packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 13, "max_length_k": 13}
        return attention.forward(module, q, k, v, None, s_aux=sinks, is_causal=True, sliding_window=4, **packing)[0]

    outs = [function(*leaves) for function in (attend, torch.compile(attend, fullgraph=True))]
    assert_same(*((out, torch.autograd.grad(out.square().sum(), leaves)) for out in outs))


@pytest.mark.slow
def test_a_model_compiled_whole(device):
    torch.compiler.reset()
    ours, _ = pair("llama", device, num_hidden_layers=1)
    compiled = torch.compile(ours, backend="eager")
    for arguments in batches(device).values():
        for use_cache in (False, True):
            assert_same(compiled(**arguments, use_cache=use_cache).logits, ours(**arguments).logits)


@pytest.mark.slow
def test_decoding_with_a_static_cache_compiles_whole(device):
    torch.compiler.reset()
    (ours, eager), ids = pair("llama", device, num_hidden_layers=1), tokens(device)
    options = {"attention_mask": padding("left", device), "max_new_tokens": 4, "use_cache": True}
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    got = ours.eval().generate(ids, cache_implementation="static", disable_compile=True, **options)
    assert torch.equal(got, eager.eval().generate(ids, **options))


def test_a_mask_survives_accelerate_fsdp_and_copies(device):
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    from torch.distributed.utils import _apply_to_tensors

    shape = {"batch_size": 3, "q_length": TOKENS, "kv_length": TOKENS, "device": device}
    mask = masks.create(**shape, attention_mask=padding("both", device).bool())
    assert send_to_device({"mask": mask}, "meta")["mask"].sequences.table.is_meta
    for same in (_apply_to_tensors(torch.clone, mask), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert isinstance(same, masks.Mask) and torch.equal(same, mask)
    with pytest.raises(AttributeError, match="masked_fill_"):
        mask.masked_fill_(mask == 0, 1)


def test_a_model_with_attention_of_its_own_is_left_and_stays_right_if_asked(device):
    config = transformers.AutoConfig.for_model("bloom", hidden_size=32, n_head=4, n_layer=1, vocab_size=VOCABULARY)
    eager, ids = transformers.AutoModelForCausalLM.from_config(config).to(device).eval(), tokens(device)
    assert attention.adopt(eager) == "BloomAttention does not use transformers' attention interface"
    assert eager.config._attn_implementation == "eager"
    asked = copy.deepcopy(eager)
    asked.config._attn_implementation = "ottava"
    assert_same(asked(ids).logits, eager(ids).logits)


def test_what_the_user_chose_is_left(device, monkeypatch):
    model = build("llama", device)
    model.config._attn_implementation = "paged|eager"
    assert "keeps the attn_implementation='paged|eager'" in attention.adopt(model)
    model.config._attn_implementation = "sdpa"
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda *args: None)
    assert "another package" in attention.adopt(model)
    assert model.config._attn_implementation == "sdpa"
    assert "float64" in attention.adopt(build("llama", device).double())


def test_arguments_that_we_lack_are_refused(device):
    model = build("llama", device)

    class Sparse(type(model.model.layers[0].self_attn)):
        def forward(self, *args):
            attention_interface = ALL_ATTENTION_FUNCTIONS["sdpa"]  # noqa: F821
            return attention_interface(self, *args, top_blocks=2)

    model.model.layers[1].self_attn.__class__ = Sparse
    assert "Sparse passes `top_blocks`" in attention.adopt(model)
    assert model.config._attn_implementation == "eager"
    x = torch.randn(1, 2, 4, 8, device=device)
    with pytest.raises(NotImplementedError, match="passes `indices`"):
        attention.forward(model, x, x, x, None, indices=x)


def composite(device):
    """An adopted Gemma 3 with its vision tower, and its eager twin. Token 1 stands for an image."""
    vision = {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4, "vision_use_head": False}
    vision |= {name: SIZES[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")}
    config = transformers.Gemma3Config(
        text_config=SIZES | MIXED, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
    )
    eager = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").to(device)
    torch.nn.init.normal_(eager.model.multi_modal_projector.mm_input_projection_weight)
    ours = copy.deepcopy(eager)
    assert attention.adopt(ours) is None
    return ours, eager


@pytest.mark.parametrize("image", [False, True])
def test_a_composite_model_keeps_packed_documents_apart(device, image):
    (ours, eager), ids, extra = composite(device), tokens(device, 1).clamp(min=2), {}
    if image:
        ids[:, 3:7] = 1
        extra = {"token_type_ids": (ids == 1).long(), "pixel_values": torch.randn(1, 3, 8, 8, device=device)}
    packed = positions([(9, TOKENS - 9)], device)
    got = ours(ids, attention_mask=torch.ones_like(ids), position_ids=packed, **extra).logits
    first = eager(ids, **extra).logits[:, :9]
    torch.testing.assert_close(got, torch.cat((first, eager(ids[:, 9:]).logits), 1), rtol=1e-4, atol=1e-4)


def test_an_interrupted_call_is_forgotten_after_the_next(device):
    (ours, eager), ids = pair("llama", device), tokens(device, 1)
    plain = copy.deepcopy(eager)
    plain.set_attn_implementation("ottava")

    def interrupt(module, args):
        raise KeyboardInterrupt

    with ours.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ours(ids, position_ids=positions([(9, TOKENS - 9)], device))
    for model in ours, plain:
        torch.testing.assert_close(model(ids).logits, eager(ids).logits, rtol=1e-4, atol=1e-4)


def test_each_part_of_a_composite_model(device):
    (ours, eager), ids = composite(device), tokens(device, 1)
    ids[:, 3:7] = 1
    arguments = {"token_type_ids": (ids == 1).long(), "pixel_values": torch.randn(1, 3, 8, 8, device=device)}
    with ottava.explain() as report:
        got = results(ours, ours(ids, **arguments).logits)
    assert_same(got, results(eager, eager(ids, **arguments).logits))
    assert sum(calls for decision, calls in report.calls.items() if decision.op == "attention") == 4


def test_a_shared_config_and_a_saved_one_stay_plain(device, tmp_path):
    reference = build("llama", device)
    model = type(reference)(reference.config)
    assert attention.adopt(model) is None and attention.adopt(model) is None
    assert reference.config._attn_implementation == "eager"
    assert model.config is model.model.layers[0].self_attn.config and model.config._attn_implementation == "ottava"
    model.save_pretrained(tmp_path)
    assert "ottava" not in (tmp_path / "config.json").read_text()


def test_a_model_still_shares_its_config_with_the_converted_one_inside_it(device):
    model = build("llama", device)
    ottava.convert(model.model, "bf16")
    model.config.output_hidden_states = True
    assert len(model(tokens(device)).hidden_states) == 3


@pytest.mark.slow
def test_a_pickle_runs_in_a_new_process(tmp_path):
    torch.save(pair("llama", torch.device("cpu"))[0], tmp_path / "model.pt")
    python("-c", "import torch; torch.load('model.pt', weights_only=False)(torch.ones(1, 4).long())", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["ottava", "transformers.modeling_utils"])
def test_the_name_works_after_a_bare_import(first):
    program = f"""
import sys, {first}
assert {first != "ottava"} or not {{"torch", "transformers"}} & set(sys.modules)
import ottava, torch, transformers
config = transformers.LlamaConfig(**{SIZES})
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="ottava")
with ottava.explain() as report:
    model(torch.ones(1, 4).long())
assert report.backends("attention") and "ottava" in transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
"""
    python("-c", program)


def test_positions_that_a_model_ignores_pack_nothing(device):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "dropout": 0.0}
    inputs = {"input_ids": tokens(device, 1), "position_ids": positions([[9, 15]], device)}
    assert_same(*(model.eval()(**inputs).logits for model in pair("bart", device, **sizes)))
