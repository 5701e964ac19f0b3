"""Converted models under transformers' own tensor parallelism, against the same models in one process."""

import copy
import functools
from unittest import mock

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from support import models  # noqa: E402
from support.common import step  # noqa: E402
from support.ranks import DEVICE, gathers_dtensors, on_ranks  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Shard  # noqa: E402
from transformers.distributed import DistributedConfig  # noqa: E402

import ottava  # noqa: E402

pytestmark = [pytest.mark.slow, gathers_dtensors]
FLIPS = 1e-2  # sums in another order flip a few roundings of later casts
SPLIT_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def loaded(folder, recipe, convert_first, distributed, **options):
    """The model as `from_pretrained` shards it, converted before or after that; and the report."""
    kind, reports = transformers.PreTrainedModel, []
    distribute = kind.maybe_distribute_model

    def convert(model):
        reports.append(ottava.convert(model, recipe, min_features=1, **options))
        return model

    def converting_first(model, *args, **kwargs):
        return distribute(convert(model) if convert_first else model, *args, **kwargs)

    with mock.patch.object(kind, "maybe_distribute_model", staticmethod(converting_first)):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(tp_size=2, **copy.deepcopy(distributed))
        )
    return (model if convert_first else convert(model)).train(), reports[0]


def one_process(folder, recipe, **options):
    """Unconverted in high precision. Else with a GEMM and a scale for each linear, as under tensor parallelism."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE).train()
    if recipe != "bf16":
        ottava.convert(model, recipe, min_features=1, depth=2, plain_logits=True, **options)
    return model


def whole(x):
    """Torch 2.11 cannot gather a strided shard, which holds a part of the gate and then a part of the other half."""
    if not isinstance(x, DTensor) or not hasattr(x.placements[0], "split_factor"):
        return x.full_tensor() if isinstance(x, DTensor) else x
    dim = x.placements[0].dim
    halves = DTensor.from_local(x.to_local().unflatten(dim, (2, -1)), x.device_mesh, [Shard(dim + 1)])
    return halves.full_tensor().flatten(dim, dim + 1)


def results(model):
    """Those of evaluation too, in which transformers hands the linears their local parts."""
    with torch.no_grad():
        evaluated = model(models.tokens(DEVICE)).logits
    found = models.trained(model, models.tokens(DEVICE)) | {"evaluated": evaluated}
    return {name: whole(value) for name, value in found.items()}


def results_of_parts(model, recipe):
    """The last MLP's and the head's, each on its own. Through a whole model, one flipped rounding flips many more."""
    x, found = torch.randn(3, 19, 32, generator=torch.Generator().manual_seed(3)).to(DEVICE), {}
    for label, part in ("mlp", model.model.layers[-1].mlp), ("head", model.lm_head):
        with torch.no_grad():
            found[label, "evaluated"] = part(x)
        found |= {(label, name): whole(value) for name, value in step(part, x, recipe).items()}
    return found


def both_orders(folder, cases):
    for recipe, distributed, options in cases:
        run = results if recipe == "bf16" else functools.partial(results_of_parts, recipe=recipe)
        want = run(one_process(folder, recipe, **options))
        for convert_first in (False, True):
            model, report = loaded(folder, recipe, convert_first, distributed, **options)
            assert any(isinstance(parameter, DTensor) for parameter in model.model.layers.parameters())
            with ottava.explain() as ran:
                models.assert_close(run(model), want, 2e-4 if recipe == "bf16" else FLIPS)
            assert "attention" in report.fused and (ran.backends("attention") or run is not results)
            assert all(name == "lm_head" or name.endswith(("gate", "router")) for name in report.left), report
            if not convert_first and "forward" in vars(model.lm_head):
                assert "tensor parallelism" in report.unfused["loss"]


def saved(kind, folder, **changes):
    torch.manual_seed(0)
    models.build(kind, "cpu", **changes).save_pretrained(folder)
    return str(folder)


def split_experts():
    """A plan that cuts every expert. Later releases merge it with the model's own; earlier ones have it already."""
    return {"tp_plan": SPLIT_EXPERTS} if "ep_size" in DistributedConfig.__dataclass_fields__ else {}


def whole_experts():
    newer = "ep_size" in DistributedConfig.__dataclass_fields__
    return {"ep_size": 2} if newer else {"enable_expert_parallel": True}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
def test_dense_models(kind, tmp_path):
    cases = [("bf16", {}, {}), ("current", {}, {"quantize_head": True}), ("rowwise", {}, {})]
    on_ranks(2, both_orders, saved(kind, tmp_path, tie_word_embeddings=False), cases[: 3 if kind == "qwen3" else 2])


def test_experts(tmp_path):
    cases = [(recipe, split_experts(), {}) for recipe in ("bf16", "current", "rowwise")]
    on_ranks(2, both_orders, saved("qwen3_moe", tmp_path), [*cases, ("bf16", whole_experts(), {})])


def under_fsdp(folder):
    mesh, reports = init_device_mesh(DEVICE.type, (2,)), []
    want = results(one_process(folder, "bf16"))
    for convert_first in (True, False):
        model = one_process(folder, "bf16")
        reports += [ottava.convert(model, "bf16")] if convert_first else []
        for module in (*model.model.layers, model.lm_head, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        reports += [] if convert_first else [ottava.convert(model, "bf16")]
        with ottava.explain() as ran:
            models.assert_close(results(model), want, 2e-4)
        assert ran.backends("sharing") == {"shared"}
    assert reports[0] == reports[1] and "loss" in reports[0].fused and not reports[0].unfused


def test_converting_after_fsdp_fuses_as_much_as_before(tmp_path):
    on_ranks(2, under_fsdp, saved("qwen3_moe", tmp_path))
