"""Promises about the API as a whole."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.hints import HINTS

import ottava
import ottava.pytorch as te
from ottava.common.recipe import DelayedScaling

SOURCE = Path(ottava.__file__).parent


def linear(**options):
    return te.Linear(8, 4, device="cpu", **options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: linear()(torch.ones(2, 7)), ValueError, r"shape \(2, 7\), but this layer needs \(..., 8\)"),
        (lambda: linear()(torch.ones(())), ValueError, r"shape \(\)"),
        (lambda: linear()(torch.ones(2, 8).half()), TypeError, "torch.float16 but the parameters are torch.float32"),
        (lambda: linear()(torch.ones(2, 8).long()), TypeError, "the input is torch.int64"),
        (lambda: linear()(torch.ones(2, 8, device="meta")), ValueError, "on meta but the parameters are on cpu"),
        (lambda: linear().to("meta")(torch.ones(2, 8)), ValueError, "call reset_parameters"),
        (lambda: linear()([1.0] * 8), TypeError, "the input is a list"),
        (lambda: te.RMSNorm(8, device="cpu")(torch.ones(2, 7)), ValueError, r"needs \(..., 8\)"),
        (lambda: te.RMSNorm(8, hidden_size=8), ValueError, "both given"),
        (lambda: te.Linear(8, 0), ValueError, "out_features=0 must be a positive integer"),
        (lambda: linear(parameters_split=("a", "b", "c")), ValueError, "must divide the 4 output features"),
        (lambda: te.LayerNormMLP(8, 8, activation="swish"), ValueError, "activation='swish' is unknown; choose from"),
        (lambda: te.LayerNormMLP(8, 8, activation_params={"limit": 1}), ValueError, "gelu takes no parameters"),
        (lambda: te.LayerNormLinear(8, 8, normalization="rms"), ValueError, "normalization='rms'"),
        (lambda: linear(fuse_wgrad_accumulation=True)(torch.ones(8)).sum().backward(), ValueError, "weight.main_grad"),
        (lambda: te.MXFP8Quantizer(te.DType.kFloat4E2M1), ValueError, "must be DType.kFloat8E4M3 or"),
        (lambda: te.Float8Quantizer(1.0, torch.zeros(1), te.DType.kFloat8E4M3), ValueError, "scale is 1.0"),
        (lambda: ottava.prepare(torch.nn.Linear(2, 2), None), ValueError, "has no Ottava layers"),
        (lambda: ottava.prepare([linear()], None), TypeError, "model is a list"),
        (lambda: ottava.convert(linear(), skip=torch.nn.Linear), TypeError, "skip is a type; pass patterns"),
        (lambda: te.quantized_model_init(DelayedScaling()).__enter__(), TypeError, "enabled is a DelayedScaling"),
        (lambda: te.make_graphed_callables(abs, (), enabled=DelayedScaling()), TypeError, "enabled is a Delayed"),
        (lambda: te.make_graphed_callables([linear()], [()]), TypeError, "modules has a list"),
        (lambda: DelayedScaling(margin=float("nan")), ValueError, "margin=nan"),
        (lambda: linear(init_method="xavier"), TypeError, "the init method of weight is 'xavier'"),
        (lambda: te.MXFP8Quantizer(te.DType.kFloat8E4M3)([1.0]), TypeError, "the input is a list"),
        (lambda: te.NVFP4Quantizer()(torch.ones(2, 8)).unsqueeze_(0), ValueError, "would reshape a quantized tensor"),
        (lambda: te.optimizers.FusedAdam(linear().parameters(), "1e-3"), ValueError, "lr='1e-3' must be a number"),
        (lambda: te.optimizers.FusedSGD([{"params": [], "maximize": True}], 1), NotImplementedError, "maximize=True"),
    ],
)
def test_bad_input_gets_one_line(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert "\n" not in str(caught.value)


def test_a_model_that_is_bound_to_callbacks_pickles():
    layer = ottava.prepare(linear(), DelayedScaling(scaling_factor_compute_algo=max))
    assert torch.equal(pickle.loads(pickle.dumps(layer)).weight, layer.weight)


def test_a_second_derivative_is_refused():
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(te.RMSNorm(8, device="cpu")(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    "name",
    [
        "module/linear.py",
        "module/mlp.py",
        "module/norm.py",
        "attention/rope.py",
        "layers/transformer.py",
        "attention/multi_head.py",
    ],
)
def test_only_hints_go_unread(name):
    for function in ast.walk(ast.parse((SOURCE / "pytorch" / name).read_text())):
        if isinstance(function, ast.FunctionDef):
            read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            unread = {argument.arg for argument in function.args.args + function.args.kwonlyargs} - read
            assert unread <= HINTS | {"self"}, function.name


@pytest.mark.parametrize(
    ("blocked", "program"),
    [
        ("torch", "import ottava; ottava.common.recipe.NVFP4BlockScaling().plan()"),
        (
            "triton",
            "import torch, ottava.pytorch as te\nwith te.autocast(): te.Linear(4, 4, device='cpu')(torch.ones(4))",
        ),
    ],
)
def test_runs_without(blocked, program):
    prelude = f"import sys; sys.path.insert(0, {str(SOURCE.parent)!r}); sys.modules[{blocked!r}] = None\n"
    done = subprocess.run([sys.executable, "-c", prelude + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
