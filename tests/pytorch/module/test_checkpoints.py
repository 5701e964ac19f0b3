"""Transformer Engine's state dicts come in, and block-FP8 files go out."""

import copy
import io
import os
import pickle
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.common import RECIPES, assert_identical, error, scaling_of, step, under

import ottava
import ottava.pytorch as te
from ottava.common.recipe import DelayedScaling

RECORDED = torch.load(Path(__file__).parents[2] / "parity/recorded/te_delayed_linear.pt", map_location="cpu")


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def legacy(value):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file


@pytest.mark.parametrize("where", ["allocated", "meta"])
def test_a_real_checkpoint_resumes(device, where):
    layer = te.Linear(64, 32, device="meta" if where == "meta" else device)
    layer.load_state_dict(copy.deepcopy(RECORDED["state_dict"]), assign=where == "meta")
    x, grad = RECORDED["next_x"].to(device), RECORDED["next_grad"].to(device)
    got = step(layer.to(device), x, DelayedScaling(amax_history_len=4), grad=grad)
    # The recording's FP8 tensor cores accumulate in about 14 bits. With fresh scales the error is above 1e-2.
    assert max(error(got["out"], RECORDED["next_out"]), error(got["x"], RECORDED["next_d_x"])) < 1e-3


def test_every_layer_takes_an_empty_extra_state():
    ops = te.ops.Sequential(te.ops.RMSNorm(8), te.ops.Linear(8, 8), te.ops.GELU(), te.ops.Dropout(0.1))
    block = te.TransformerLayer(16, 32, 2, output_layernorm=True, qk_norm_type="L2Normalization")
    model = torch.nn.ModuleList([ops, block, te.GroupedLinear(2, 8, 8)])
    leaves = [name for name, module in model.named_modules() if not list(module.children())]
    extras = {f"{name}._extra_state": torch.empty(0, dtype=torch.uint8) for name in leaves}
    assert tuple(model.load_state_dict(model.state_dict() | extras)) == ([], [])


@pytest.mark.parametrize("form", ["nested", "file", "megatron"])
def test_other_forms_of_the_state(form):
    source, target = (te.ops.BasicLinear(8, 8, device="cpu") for _ in "ab")
    step(source, torch.randn(4, 8), "delayed")
    tensors = {key: tensor.detach() for key, tensor in scaling_of(source).tensors().items()}
    halves = {
        side: {k: t for k, t in tensors.items() if end in k} for side, end in [("forward", "fwd"), ("backward", "bwd")]
    }
    extra = as_tensor(pickle.dumps(halves)) if form == "nested" else legacy(tensors)
    if form == "megatron":  # from 0.21 it replaces the function that torch pickles storages with
        names = b"torch.storage\n_load_from_bytes", b"megatron.core.safe_globals\nsafe_load_from_bytes"
        extra = pickle.dumps(tensors, 3)
        assert names[0] in extra
        extra = as_tensor(extra.replace(*names))
    target.load_state_dict({"weight": source.weight, "_extra_state": extra})
    assert_identical(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("how", ["outside", "inside a storage", "file"])
def test_code_is_refused_by_name_and_nothing_loads(tmp_path, how):
    payload = Call(os.mkdir, str(tmp_path / "ran"))
    if how == "inside a storage":
        payload = Call(torch.storage._load_from_bytes, legacy(payload).getvalue())
    extra = legacy(payload) if how == "file" else as_tensor(pickle.dumps({"scale_fwd": payload}))
    layer = te.TransformerLayer(16, 32, 2)
    before, other = copy.deepcopy(layer.state_dict()), te.TransformerLayer(16, 32, 2).state_dict()
    with pytest.raises(
        RuntimeError, match=r"names \w+\.mkdir, which is not allowed; delete 'layernorm_mlp._extra_state'"
    ):
        layer.load_state_dict(other | {"layernorm_mlp._extra_state": extra})
    assert not (tmp_path / "ran").exists()
    assert_identical(layer.state_dict(), before)


def test_damaged_or_foreign_state_leaves_the_layer_as_it_was():
    layer, rng = te.LayerNormMLP(8, 8), random.Random(0)
    before, real = copy.deepcopy(layer.state_dict()), RECORDED["state_dict"]["_extra_state"]
    cases = [
        (real, r"scale_fwd has shape \(3,\), but this layer needs \(6,\)"),
        (torch.ones(3), "not a tensor of bytes"),
    ]
    for extra, message in cases + [(real[: rng.randrange(1, len(real))], "it is damaged") for _ in range(20)]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(te.LayerNormMLP(8, 8).state_dict() | {"_extra_state": extra})
    assert_identical(layer.state_dict(), before)


def decoded(file, key):
    """As an inference engine reads it."""
    codes, scales = file[key], file[f"{key}_scale_inv"]
    assert codes.dtype == torch.float8_e4m3fn and scales.dtype == torch.float32
    assert scales.shape == (*codes.shape[:-2], *((size + 127) // 128 for size in codes.shape[-2:]))
    scales = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
    return codes.double() * scales[..., : codes.shape[-2], : codes.shape[-1]]


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
@pytest.mark.parametrize("kind", ["plain", "split", "experts", "stacked"])
@pytest.mark.parametrize("stored", [False, True], ids=["cast", "stored"])
def test_saved_weights_are_those_of_the_forward_pass(device, tmp_path, recipe, kind, stored):
    """The identity quantizes exactly, so the output is the weight as the GEMM saw it."""
    eye, options = torch.eye(150, device=device), {"bias": False, "device": device}
    with te.quantized_model_init(stored, RECIPES[recipe]()):
        if kind in ("plain", "split"):
            layer = te.Linear(150, 140, parameters_split={"q": 128, "k": 12} if kind == "split" else None, **options)
            call = layer
        else:
            layer = te.GroupedLinear(2, 150, 140, single_grouped_weight=kind == "stacked", **options)
            call = lambda x: layer(x.repeat(2, 1), [150, 150]).view(2, 150, 140).transpose(0, 1).flatten(1)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.mul_(torch.rand(*weight.shape[:-1], 1, device=device) ** 4 * random.Random(len(weight)).random())
    step(layer, eye, recipe, call)
    with under(recipe), torch.no_grad():
        ottava.save_fp8(layer, tmp_path / "model.safetensors")
        seen = call(eye).T
    file, keys = load_file(tmp_path / "model.safetensors"), [name for name, _ in layer.named_parameters()]
    assert len(file) == 2 * len(keys)
    assert error(torch.cat([decoded(file, key).flatten(0, -2) for key in keys]), seen) < 1e-6


def test_the_rest_of_a_saved_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 128), te.LayerNormMLP(128, 128), torch.nn.Linear(128, 9))
    model[2].weight, path = model[0].weight, tmp_path / "model.safetensors"
    with pytest.raises(ValueError, match="no weight of model is quantized"):
        ottava.save_fp8(model, path)
    config = ottava.save_fp8(ottava.prepare(model, RECIPES["delayed"]()), path)
    with pytest.raises(ValueError, match="1 has e4m3/1x32 weights"):
        ottava.save_fp8(ottava.prepare(model, RECIPES["mxfp8"]()), path)
    expected = {name for name, _ in model.named_parameters()} | {f"1.fc{n}_weight_scale_inv" for n in (1, 2)}
    assert set(load_file(path)) == expected and os.listdir(tmp_path) == [path.name]
    assert config["modules_to_not_convert"] == ["2"] and config["weight_block_size"] == [128, 128]
    with safe_open(path, "pt") as file:
        assert file.metadata()["ottava_format"] == "1"
