"""Whole converted models of the families that we know, against the same models unconverted."""

import copy
import io

import pytest
import torch
from support.common import QUANTIZED, RECIPES, assert_identical, error, scaling_of
from torch.nn.utils import parametrizations

import ottava
import ottava.pytorch as te
from ottava.pytorch.linear.state import state_of

transformers = pytest.importorskip("transformers")

from support.models import FUSED, assert_close, build, padded, pair, tokens, trained  # noqa: E402

QKV, GATE_UP = "q_proj, k_proj, v_proj", "gate_proj, up_proj"
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
VARIANTS = [(kind, {}) for kind in FUSED] + [
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    ("deepseek_v3", GROUPS | {"num_experts_per_tok": 4, "routed_scaling_factor": 1.5}),
    ("deepseek_v3", {"norm_topk_prob": False}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("llama", {"hidden_act": "relu2", "tie_word_embeddings": True, "use_cache": True}),
]


def fusions(report):
    return {(decision.problem, decision.backend) for decision in report if decision.op == "sharing"}


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=str)
def test_a_family_matches_its_own_code(device, kind, changes, padding):
    (ours, theirs), ids = pair(kind, device, **changes), tokens(device)
    inputs = padded(ids, padding) if padding else {}
    with ottava.explain() as report:
        got = trained(ours, ids, **inputs)
    assert_close(got, trained(theirs, ids, **inputs))
    assert {backend for _, backend in fusions(report)} == {"shared"}
    assert all(report.backends(op) for op in ("attention", "attention_grad", "heads", "heads_grad", "norm"))
    has_experts = any("experts" in name for name, _ in ours.named_modules())
    assert any(decision.op.startswith("grouped") for decision in report) == has_experts
    assert bool(report.backends("router")) == bool(report.backends("router_grad")) == has_experts


@pytest.mark.parametrize("kind", FUSED)
def test_a_packed_batch_is_its_documents_one_by_one(device, kind):
    (ours, theirs), documents = pair(kind, device), tokens(device, 1, 23).split([9, 2, 12], 1)
    positions = torch.cat([torch.arange(document.shape[1], device=device) for document in documents])[None]
    ids = torch.cat(documents, 1)
    got = trained(ours, ids, ids.where(positions > 0, -100), position_ids=positions)
    each = [trained(theirs, document, num_items_in_batch=20) for document in documents]
    want = {name: sum(results.get(name, 0) for results in each) for name in got if name != "logits"}
    got["logits"] = ours(ids, position_ids=positions).logits[0]
    assert_close(got, want | {"logits": torch.cat([results["logits"] for results in each])})


@pytest.mark.parametrize("kind", FUSED)
def test_generation_gives_the_same_tokens(device, kind):
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=device)
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False, "use_cache": True}
    assert_identical(*(model.eval().generate(tokens(device, 2, 6), **options) for model in pair(kind, device)))


@pytest.mark.parametrize("recipe", QUANTIZED)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3_text"])
def test_a_recipe_is_as_accurate_fused_as_apart(device, kind, recipe):
    ours, theirs = pair(kind, device, RECIPES[recipe](), initializer_range=0.05)
    apart, ids = copy.deepcopy(ours), tokens(device)
    want, fused = trained(theirs, ids), trained(ours, ids)
    with ottava.force(sharing="apart"):
        alone = trained(apart, ids)
    for name in "logits", "model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight":
        assert 1e-3 < error(fused[name], want[name]) < 1.5 * error(alone[name], want[name])


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_under_torchs_autocast(device, kind):
    ours, theirs = pair(kind, device, initializer_range=0.05, num_experts_per_tok=4)  # no routing to flip
    exact = trained(theirs, ids := tokens(device))
    with torch.autocast(device.type, torch.bfloat16):
        outs = [model(ids, labels=ids, output_hidden_states=True) for model in (ours, theirs)]
    assert [h.dtype for h in outs[0].hidden_states] == [h.dtype for h in outs[1].hidden_states]
    outs[0].loss.backward()
    assert all(error(p.grad, exact[name]) < 0.05 for name, p in ours.named_parameters())


@pytest.mark.parametrize(("kind", "sums"), [("llama", 0), ("qwen3_moe", 1), ("gemma3_text", 0)])
def test_residuals_join_the_chains_where_they_can(device, kind, sums):
    """Experts leave their sums to autograd."""
    ours, _ = pair(kind, device, RECIPES["current"]())
    seen = []
    ours.model.layers[-1].register_forward_hook(lambda module, args, output: seen.extend((args[0], output)))
    ours(tokens(device))
    nodes, found = {seen[1].grad_fn}, set()
    while nodes := nodes - found - {None, seen[0].grad_fn}:
        found |= nodes
        nodes = {earlier for node in nodes for earlier, _ in node.next_functions}
    assert sum(node.name() == "AddBackward0" for node in found) == sums
    assert sum(earlier is seen[0].grad_fn for node in found for earlier, _ in node.next_functions) == 1


def routers(kind, device, **changes):
    """The last layer's router, converted and not. DeepSeek's gets a bias, under which most scores are negative."""
    theirs = build(kind, device, **changes)
    for name, buffer in theirs.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(-0.7, 0.2)
    ours = copy.deepcopy(theirs)
    report = ottava.convert(ours, "bf16")
    name = "model.layers.1.mlp." + ("router" if kind == "gpt_oss" else "gate")
    return ours.get_submodule(name), theirs.get_submodule(name), report.unfused.get(name)


def by_expert(logits, weights, experts):
    """A router's result, in no order of its own."""
    return {"logits": logits, "weights": torch.zeros_like(logits, dtype=weights.dtype).scatter(1, experts, weights)}


@pytest.mark.parametrize(
    ("kind", "changes"), [each for each in VARIANTS if each[0] in ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3")]
)
def test_a_router_gives_what_its_own_code_gives(device, kind, changes):
    (*both, obstacle), x = routers(kind, device, **changes), torch.randn(50, 32, device=device)
    assert obstacle is None
    assert_close(*[by_expert(*router(x)) for router in both], 1e-5)
    ours, theirs = ([(t.dtype, t.shape) for t in router.bfloat16()(x.bfloat16())] for router in both)
    assert ours == theirs


@pytest.mark.parametrize(
    "changes",
    [{"num_experts_per_tok": 6}, {"n_routed_experts": 8, "num_experts_per_tok": 5}, {"topk_group": 0}],
    ids=str,
)
def test_a_router_that_ranks_groups_otherwise_keeps_its_own_code(device, changes):
    (*both, obstacle), x = routers("deepseek_v3", device, **GROUPS | changes), torch.randn(50, 32, device=device)
    assert "topk_group" in obstacle
    assert_identical(*[router(x) for router in both])


def test_deepseeks_router_follows_torchs_autocast(device):
    (*both, _), x = routers("deepseek_v3", device), torch.randn(50, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_identical(*[router(x) for router in both])


@pytest.mark.parametrize("how", ["hook", "parametrization", "learned factor"])
def test_whoever_meddles_with_a_router_is_heard(device, how):
    models, results = pair("deepseek_v3", device), []
    for model in models:
        torch.manual_seed(0)
        router = model.model.layers[1].mlp.gate
        if how == "hook":
            router.register_forward_hook(lambda module, args, output: (output[0].mul_(2), *output[1:]))
        elif how == "parametrization":
            parametrizations.spectral_norm(router)  # each read of the weight is a step of its iteration
        else:
            router.routed_scaling_factor = torch.nn.Parameter(torch.tensor(2.0, device=device))
        results.append(trained(model, tokens(device)))
    assert_close(*results)


@pytest.mark.parametrize("part", ["model.layers.1.mlp.gate", "model.norm", "lm_head"])
def test_a_parametrization_outlasts_a_lower_depth(device, part):
    models = pair("mixtral", device)
    for model in models:
        parametrizations.weight_norm(model.get_submodule(part))
    ottava.convert(models[0], "bf16", depth=1)
    assert_close(*(trained(model, tokens(device)) for model in models))


def pads_by_default(kwargs):
    return kwargs | {"attention_mask": kwargs["input_ids"] % 3 > 0} if kwargs["attention_mask"] is None else kwargs


@pytest.mark.parametrize("how", ["pre-hook", "forward", "longer embeddings"])
def test_nobody_meets_a_mask_that_was_not_given(device, how):
    models, ids = pair("llama", device), tokens(device)
    ids[:, 0] = 4  # every query sees a key
    for trunk in (model.model for model in models):
        if how == "pre-hook":
            trunk.register_forward_pre_hook(lambda _, args, kwargs: (args, pads_by_default(kwargs)), with_kwargs=True)
        elif how == "forward":
            trunk.forward = lambda _forward=trunk.forward, **kwargs: _forward(**pads_by_default(kwargs))
        else:
            trunk.embed_tokens.register_forward_hook(lambda module, args, output: output.repeat(1, 2, 1))
    assert error(*(model(ids).logits for model in models)) < 1e-4


def test_a_hook_on_the_norm_that_ends_a_branch_sees_no_residual(device):
    models, ids = pair("gemma3_text", device), tokens(device)
    for model in models:
        model.model.layers[0].post_feedforward_layernorm.register_forward_hook(lambda module, args, output: 2 * output)
    assert_close(*(trained(model, ids) for model in models))


def test_hidden_states_router_logits_and_attention_weights(device):
    (ours, theirs), ids = pair("mixtral", device), tokens(device)
    asked = {"output_hidden_states": True, "output_router_logits": True, "output_attentions": True}
    with ottava.explain() as report:
        got, want = (model(ids, labels=ids, **asked) for model in (ours, theirs))
    for field in "loss", "aux_loss", "hidden_states", "router_logits", "attentions":
        torch.testing.assert_close(got[field], want[field], rtol=1e-4, atol=1e-4)
    assert fusions(report) == {(QKV, "shared")}


PARTS = ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.q_norm", "self_attn.o_proj"]
PARTS += ["post_attention_layernorm", "mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"]


@pytest.mark.parametrize("how", ["hook", "pre-hook", "forward"])
@pytest.mark.parametrize("part", PARTS)
def test_whoever_meddles_with_a_part_is_heard(device, part, how):
    def shifted(value):
        return (value[0] + 1, *value[1:]) if isinstance(value, tuple) else value + 1

    def before(module, args, kwargs):
        return (shifted(args), kwargs) if args else (args, kwargs | {"hidden_states": kwargs["hidden_states"] + 1})

    models, ids = pair("qwen3", device), tokens(device)
    untouched = trained(models[0], ids)
    for model in models:
        module = model.model.layers[0].get_submodule(part)
        if how == "hook":
            module.register_forward_hook(lambda module, args, output: shifted(output))
        elif how == "pre-hook":
            module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            module.forward = lambda *args, _forward=module.forward, **kwargs: shifted(_forward(*args, **kwargs))
    got, want = (trained(model, ids) for model in models)
    assert_close(got, want)
    assert error(got["logits"], untouched["logits"]) > 1e-2


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["LlamaMLP", "LlamaRMSNorm", "LlamaDecoderLayer", "rotate_half"])
def test_a_patch_of_transformers_is_followed(device, monkeypatch, name, when):
    modeling, theirs = transformers.models.llama.modeling_llama, build("llama", device)
    owner, attribute = (modeling, name) if name.islower() else (getattr(modeling, name), "forward")
    ours, original = copy.deepcopy(theirs), getattr(owner, attribute)
    if when == "after":
        ottava.convert(ours, "bf16")
    monkeypatch.setattr(owner, attribute, lambda *args, **kwargs: 0.5 * original(*args, **kwargs))
    if when == "before":
        reasons = set(ottava.convert(ours, "bf16").unfused.values())
        assert reasons == {f"{name} has been patched" if name.islower() else "it has a forward of its own"}
    assert_close(*(trained(model, tokens(device)) for model in (ours, theirs)))


def test_the_report(device):
    model = build("qwen3_moe", device)
    report = ottava.convert(model, "block", skip="model.layers.0.self_attn.k_proj", min_features=16)
    assert list(report.left) == ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.gate", "lm_head"]
    assert report.unfused == {"model.layers.0.self_attn": "k_proj is not converted, or is wrapped by an adapter"}
    assert {"attention", "loss", "model.layers.1.mlp.experts", "model.layers.1.self_attn"} <= report.fused.keys()
    attention, key, dense, experts, router, head = 3072, 512, 3 * 32 * 48, 2 * 3 * 32 * 16, 4 * 32, 60 * 32
    reached = 2 * attention - key + dense + experts
    assert report.share == pytest.approx(reached / (reached + key + router + head))
    assert f"use Float8BlockScaling, and do {report.share:.0%} of the GEMM work" in str(report)


def test_another_release_runs_a_depth_lower(device, monkeypatch):
    monkeypatch.setattr("ottava.integrations.transformers.releases._installed", lambda: (6, 0))
    report = ottava.convert(build("llama", device), "bf16")
    assert list(report.fused) == ["attention", "loss"] and "newer than" in report.unfused["decoder layers"]
    monkeypatch.setattr("ottava.integrations.transformers.releases._installed", lambda: (4, 57))
    report = ottava.convert(build("llama", device), "bf16")
    assert not report.fused and "only linears" in report.unfused[""] and len(report.converted) == 14


def test_skip_and_keep_high_precision_reach_inside(device):
    kept, skipped = pair("llama", device, "nvfp4")
    names = "*.layers.0.self_attn.v_proj", "*.layers.1.mlp.down_proj", "*.layers.1.mlp.gate_proj"
    ottava.keep_high_precision(kept, names)
    ottava.convert(skipped, "nvfp4", skip=names, min_features=1)
    with ottava.explain() as report, torch.no_grad():
        assert error(kept(tokens(device)).logits, skipped(tokens(device)).logits) < 1e-6
    assert fusions(report) == {(names, way) for names in (QKV, GATE_UP) for way in ("shared", "apart")}


def test_the_monitor_sees_each_linear_and_changes_nothing(device):
    (model, _), ids = pair("llama", device, "mxfp8", head_dim=16, intermediate_size=64), tokens(device)
    unwatched, fused, apart = trained(model, ids), ottava.Monitor(model), ottava.Monitor(model, "*.k_proj")
    with fused:
        assert_identical(trained(model, ids), unwatched)
    with apart, ottava.force(sharing="apart"):
        trained(model, ids)
    assert len(fused.read()) == 14 * 3 and len(apart.read()) == 2 * 3
    for key, statistics in apart.read().items():  # blocks of 32 never hold rows or columns of two linears here
        assert fused.read()[key][1:] == pytest.approx(statistics[1:], rel=0.1, abs=1e-3)


def test_delayed_scales_that_were_fitted_apart_carry_over(device):
    (model, _), ids = pair("llama", device, RECIPES["delayed"]()), tokens(device)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 50
    with ottava.force(sharing="apart"):
        trained(model, ids)
    with ottava.Monitor(attention) as monitor:
        trained(model, ids)
    assert monitor.read()["v_proj", "weight"].saturation == 0
    assert (scaling_of(attention.v_proj).forward.scale == 1).all()
    resumed, _ = pair("llama", device, RECIPES["delayed"]())
    resumed.load_state_dict(model.state_dict())
    assert_identical(trained(resumed, ids), trained(model, ids))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_checkpointing_replays_what_an_autocast_decided(device, kind, reentrant):
    (model, _), ids, results = pair(kind, device), tokens(device), []
    ottava.keep_high_precision(model, "*.layers.0.mlp.up_proj")
    for _ in range(2):
        model.zero_grad()
        with te.autocast(recipe=RECIPES["current"]()):
            loss = model(ids, labels=ids).loss
        loss.backward()
        results.append({name: p.grad for name, p in model.named_parameters()})
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*results, bound=1e-5)


def test_copies_and_pickles_stay_fused(device):
    (model, theirs), ids, file = pair("gpt_oss", device, "current"), tokens(device), io.BytesIO()
    assert list(model.state_dict()) == list(theirs.state_dict())
    torch.save(model, file)
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_identical(twin(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("kind", "recipe", "backend"),
    [
        *((kind, "current", "aot_eager") for kind in ("llama", "gemma3_text", "gpt_oss", "deepseek_v3")),
        ("qwen3_moe", "delayed", "aot_eager"),
        pytest.param("qwen3_moe", "bf16", "inductor", marks=pytest.mark.slow),
    ],
)
def test_each_layer_compiles_whole(device, kind, recipe, backend):
    (eager, _), ids = pair(kind, device, recipe), tokens(device)
    compiled = copy.deepcopy(eager)
    torch.compiler.reset()
    for layer in compiled.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    with ottava.explain() as report:
        got = trained(compiled, ids)
    assert_close(got, trained(eager, ids))
    assert {backend for _, backend in fusions(report)} == {"shared"}


@pytest.mark.parametrize("how", ["quantize_head", "with plain logits", "afterwards"])
def test_the_head_is_quantized_when_asked(device, how):
    (model, theirs), ids = pair("llama", device), tokens(device)
    if how == "afterwards":
        ottava.convert(model.lm_head, "current", min_features=1)
    else:
        ottava.convert(model, "current", min_features=1, quantize_head=True, plain_logits=how != "quantize_head")
        ottava.keep_high_precision(model, "model")
    with ottava.Monitor(model, "lm_head") as monitor, ottava.explain() as report:
        got, want = trained(model, ids), trained(theirs, ids)
    assert bool(report.backends("linear_cross_entropy")) == (how == "quantize_head")
    assert 0.01 < error(got["lm_head.weight"], want["lm_head.weight"]) < 0.2
    assert 0.01 < monitor.read()["lm_head", "weight"].error < 0.05
    assert_close(trained(ottava.keep_high_precision(model), ids), want)


def test_a_head_that_awaits_its_recipe_stays_fused(device):
    (model, theirs), ids = pair("llama", device), tokens(device)
    assert "loss" in ottava.convert(model, "bf16", quantize_head=True).fused
    with ottava.explain() as report:
        assert_close(trained(model, ids), want := trained(theirs, ids))
    assert report.backends("linear_cross_entropy") and state_of(model.lm_head).name == "lm_head"
    ottava.prepare(model.lm_head, RECIPES["current"]())
    assert 0.01 < error(trained(model, ids)["lm_head.weight"], want["lm_head.weight"]) < 0.2


def test_converting_again_at_depth_1_gives_back_all_but_the_gemms(device):
    (model, theirs), ids = pair("mixtral", device), tokens(device)
    ottava.convert(model, "bf16", depth=1)
    with ottava.explain() as report:
        assert_close(trained(model, ids), trained(theirs, ids))
    assert not any(report.backends(op) for op in ("attention", "sharing", "norm", "linear_cross_entropy"))
    assert model.config._attn_implementation == "eager"


def test_pruned_experts_can_be_converted_again(device):
    models = pair("mixtral", device)
    for block in (layer.mlp for model in models for layer in model.model.layers):
        for module in block.gate, block.experts:
            module.num_experts = 3
            for name, weight in list(module.named_parameters()):
                setattr(module, name, torch.nn.Parameter(weight[:3].clone()))
    ottava.convert(models[0], "bf16")
    assert_close(*(trained(model, tokens(device)) for model in models))


def test_the_gradient_of_the_logits_needs_plain_ones(device):
    (model, _), ids = pair("llama", device), tokens(device)
    with pytest.raises(RuntimeError, match="plain_logits=True"):
        model(ids, labels=ids).logits.retain_grad()
    ottava.convert(model, "bf16", plain_logits=True)
    out = model(ids, labels=ids)
    out.logits.retain_grad()
    out.loss.backward()
    assert out.logits.grad[:, :-1].all()
