"""Which weights `save_fp8` writes as codes, and how its files load back."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file
from support.common import RECIPES, assert_identical, error, step
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ottava
import ottava.pytorch as te

FP8_ERROR = 0.04  # E4M3 rounds normal values by 0.027


@pytest.fixture
def saved(tmp_path):
    def save(model):
        ottava.save_fp8(model, tmp_path / "model.safetensors")
        return load_file(tmp_path / "model.safetensors")

    return save


def converted(model, recipe="block"):
    ottava.convert(model, RECIPES[recipe]())
    return model


LAYERS = {
    "converted": lambda: nn.Sequential(nn.Linear(150, 260)),
    "split": lambda: te.Linear(150, 140, parameters_split={"q": 128, "k": 12}),
    "mlp": lambda: te.LayerNormMLP(130, 140),
    "experts": lambda: te.GroupedLinear(2, 150, 140),
    "stacked": lambda: te.GroupedLinear(2, 150, 140, single_grouped_weight=True),
    "ops": lambda: te.ops.Sequential(te.ops.Linear(150, 140)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_a_file_loads_back(device, saved, kind, recipe):
    source, target = (converted(LAYERS[kind]().to(device, torch.bfloat16), recipe) for _ in "ab")
    with torch.no_grad():
        for parameter in source.parameters():
            parameter[..., 128:] *= 8  # so that the blocks differ in scale
    file = saved(source)
    keys = list(file)
    assert any(key.endswith("_scale_inv") for key in keys)
    assert tuple(target.load_state_dict(file, assign=kind == "mlp")) == ([], []) and list(file) == keys
    for got, want in zip(target.parameters(), source.parameters()):
        assert got.dtype == torch.bfloat16 and error(got, want) < FP8_ERROR


@pytest.mark.parametrize("scales", [None, torch.ones(1, 1), torch.ones(3, 2, dtype=torch.uint8)])
def test_codes_without_their_scales_do_not_load(saved, scales):
    model = converted(LAYERS["converted"]())
    file, before = saved(model), copy.deepcopy(model.state_dict())
    del file["0.weight_scale_inv"]
    with pytest.raises(RuntimeError, match=r"0\.weight holds FP8 codes, but 0\.weight_scale_inv is"):
        model.load_state_dict(file if scales is None else file | {"0.weight_scale_inv": scales}, strict=False)
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize(("steps", "factor"), [(0, 0.1), (1, 1e-5), (1, 4.0), (1, 0.0)])
def test_a_delayed_scale_that_does_not_suit_the_weight_is_not_used(device, saved, steps, factor):
    layer = ottava.prepare(te.Linear(128, 128, device=device), RECIPES["delayed"]())
    for _ in range(steps):
        step(layer, torch.randn(8, 128, device=device), "delayed")
    layer.weight.data *= factor
    before, file = copy.deepcopy(layer.state_dict()), saved(layer)
    assert error(file["weight"].double() * file["weight_scale_inv"], layer.weight) < FP8_ERROR
    assert_identical(layer.state_dict(), before)


def test_each_key_of_a_layer_has_one_form(saved):
    twice = nn.Linear(128, 128, False)
    file = saved(converted(nn.Sequential(twice, twice, checkpoint_wrapper(nn.Linear(128, 128, False)))))
    assert set(file) == {f"{index}.weight{suffix}" for index in range(3) for suffix in ("", "_scale_inv")}
    assert {file[f"{index}.weight"].dtype for index in range(3)} == {torch.float8_e4m3fn}


def test_a_linear_that_never_ran_keeps_its_values(device, saved):
    shapes = {"eager": 131, "compiled": 133, "bypassed": 137}
    model = converted(nn.ModuleDict({name: nn.Linear(128, size) for name, size in shapes.items()}).to(device))
    x = torch.randn(8, 128, device=device)
    model.eager(x)
    torch.compile(lambda x: model["compiled"](x), fullgraph=True, backend="eager")(x)
    with pytest.warns(UserWarning, match="bypassed  it has never been called"):
        file = saved(model)
    assert [name for name in shapes if f"{name}.weight_scale_inv" in file] == ["eager", "compiled"]
    assert_identical(file["bypassed.weight"], model.bypassed.weight.detach().cpu())


@pytest.mark.parametrize("tags", [{"ds_shape": torch.Size([256])}, {"allreduce": False}, {"placements": ()}, None])
def test_part_of_a_model_is_refused(tmp_path, saved, tags):
    model = converted(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128, device="cpu" if tags else "meta")))
    vars(model[1].weight).update(tags or {})
    with pytest.raises(ValueError, match="1 is sharded" if tags else "1.weight is on the meta device"):
        saved(model)
    assert not os.listdir(tmp_path)
