"""Users' fusions of one pass, which meet Ottava's other pass in the operations' contexts."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import error, output_grad, step
from support.experts import FORMATS, randomized
from support.ranks import DEVICE, on_ranks

import ottava.pytorch as te
from ottava.pytorch import ops
from ottava.pytorch.ops import fuser


class LinearSiLU(ops.FusedOperation):
    """Forward only. It saves no more than backward needs."""

    quantizer = None

    def fuser_forward(self, basic_op_ctxs, input_, **_):
        (linear, activation), weight = basic_op_ctxs, self.basic_ops[0].weight
        middle = F.linear(input_, weight)
        linear.save_for_backward(input_ if weight.requires_grad else None, weight)
        linear.dtype, linear.with_quantized_compute = weight.dtype, self.quantizer is not None
        linear.input_requires_grad, linear.weight_requires_grad = True, weight.requires_grad
        linear.input_quantizer = linear.weight_quantizer = linear.grad_output_quantizer = self.quantizer
        linear.grad_input_quantizer = None
        activation.save_for_backward(middle)
        activation.dtype, activation.prev_op_grad_output_quantizer = weight.dtype, None
        return F.silu(middle), [(), ()]


class LinearReLUScale(ops.FusedOperation):
    """Backward only."""

    def fuser_backward(self, basic_op_ctxs, grad_output, **_):
        linear, activation, scale = basic_op_ctxs
        self.seen.append({"x": linear.saved_tensors[0], **vars(linear)})
        (x, weight), (middle,) = linear.saved_tensors, activation.saved_tensors
        assert scale.saved_tensors == () and activation.prev_op_grad_output_quantizer is None
        grad = (grad_output * self.basic_ops[2].scale * (middle > 0)).to(activation.dtype)
        return grad @ weight.to(linear.dtype), [(grad.T @ x,), (), ()], [(), (), ()]


class InTurn(ops.FusedOperation):
    """Calls each operation's own pass, so that registering it runs all of Ottava's passes apart."""

    def fuser_forward(self, basic_op_ctxs, input_, **_):
        for ctx, op in zip(basic_op_ctxs, self.basic_ops):
            input_ = op.op_forward(ctx, input_)
        return input_, [()] * len(self.basic_ops)


def fuse_all(kind, register=ops.register_forward_fusion):
    register(lambda found, recipe: [kind(found)])


def exact(formula, x, weight):
    x, weight = (t.detach().double().requires_grad_() for t in (x, weight))
    y = formula(F.linear(x, weight))
    return dict(zip(("out", "x", "0.weight"), (y, *torch.autograd.grad(y, (x, weight), output_grad(y)))))


def worst(got, want):
    return max(error(got[key], want[key]) for key in want)


@pytest.mark.parametrize("option", ["plain", "frozen", "main_grad", "quantizers"])
def test_forward_only(device, option, monkeypatch):
    linear = ops.BasicLinear(32, 16, device=device, accumulate_into_main_grad=option == "main_grad")
    model, x = ops.Sequential(linear, ops.SiLU()), torch.randn(2, 8, 32, device=device)
    linear.weight.requires_grad_(option != "frozen").main_grad = torch.ones_like(linear.weight)
    if option == "quantizers":
        monkeypatch.setattr(LinearSiLU, "quantizer", te.MXFP8Quantizer(te.DType.kFloat8E4M3))
    fuse_all(LinearSiLU)
    got, want = step(model, x, "current"), exact(F.silu, x, linear.weight)  # the context decides, and not the recipe
    assert (got["0.weight"] is None) == (option in ("frozen", "main_grad"))
    if option == "frozen":
        del want["0.weight"]
    if option == "main_grad":
        got["0.weight"] = linear.weight.main_grad - 1
    assert 0.01 < worst(got, want) < 0.06 if option == "quantizers" else worst(got, want) < 1e-5


@pytest.mark.parametrize("name", ["none", "current"])
def test_backward_only(device, name, monkeypatch):
    model = ops.Sequential(ops.BasicLinear(32, 16, device=device), ops.ReLU(), ops.ConstantScale(3))
    x, seen = torch.randn(8, 32, device=device), []
    unfused = step(model, x, name)["out"]
    monkeypatch.setattr(LinearReLUScale, "seen", seen, raising=False)
    fuse_all(LinearReLUScale, ops.register_backward_fusion)
    got = step(model, x, name)
    want = exact(lambda middle: 3 * middle * (unfused > 0), x, model[0].weight)
    assert error(got["out"], unfused) < 1e-6 and worst(got, want | {"out": unfused}) < 1e-5
    (ctx,) = seen
    assert ctx["input_requires_grad"] and ctx["weight_requires_grad"] and ctx["dtype"] == torch.float32
    assert ctx["with_quantized_compute"] == (name == "current")
    if name == "none":
        assert [ctx[f"{role}_quantizer"] for role in ("input", "weight", "grad_output", "grad_input")] == [None] * 4
    else:
        assert 0.01 < error(ctx["input_quantizer"](x).dequantize(), x) < 0.04
        assert ctx["grad_output_quantizer"](x)._fp8_dtype == te.DType.kFloat8E5M2


@pytest.mark.parametrize("name", ["none", "delayed", "block", "mxfp8", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_the_passes_apart_equal_the_operations(device, name):
    """With delayed scaling, a linear whose passes run apart takes its scales from the data."""
    activation = ops.SwiGLU(cache_quantized_input=name == "block")
    found = ops.BasicLinear(32, 64), ops.Identity(), ops.Bias(64), activation, ops.ConstantScale(-2)
    model, x = randomized(ops.Sequential(*found)).to(device), torch.randn(3, 16, 32, device=device)
    want = step(copy.deepcopy(model), x, FORMATS["current" if name == "delayed" else name]())
    fuse_all(InTurn)
    assert worst(step(model, x, FORMATS[name]()), want) < (5e-3 if x.is_cuda and name != "none" else 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_recipe(device, reentrant):
    model = ops.Sequential(ops.BasicLinear(32, 16, device=device), ops.GELU())
    x = torch.randn(16, 32, device=device)
    fuse_all(InTurn)
    want = step(model, x, "current")
    replayed = lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant)
    assert worst(step(model, x, "current", replayed), want) == 0


def test_under_torch_autocast(device):
    model, x = ops.Sequential(ops.BasicLinear(32, 16, device=device), ops.GELU()), torch.randn(8, 32, device=device)
    call = torch.autocast(device.type, torch.bfloat16)(model)
    fuse_all(InTurn)
    got = step(model, x, call=call)
    assert [got[key].dtype for key in got] == [torch.bfloat16, torch.float32, torch.float32]
    assert worst(got, exact(lambda middle: F.gelu(middle, approximate="tanh"), x, model[0].weight)) < 0.01


def tensor_parallel_mlp(sequence):
    options = {"device": DEVICE, "sequence_parallel": sequence}
    up = ops.BasicLinear(32, 64, tensor_parallel_mode="column", **options)
    model = ops.Sequential(up, ops.SiLU(), ops.BasicLinear(64, 32, tensor_parallel_mode="row", **options))
    torch.manual_seed(dist.get_rank() * sequence)
    x = torch.randn(4, 3, 32, device=DEVICE)
    want = step(model, x)
    fuse_all(InTurn)
    try:
        return worst(step(model, x), want)
    finally:
        fuser._fusions["forward"].clear()


@pytest.mark.slow
@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallel(sequence):
    assert max(on_ranks(2, tensor_parallel_mlp, sequence)) < 1e-5


def test_nothing_is_skipped_silently(device):
    model, x = ops.Sequential(ops.ConstantScale(2), ops.AddExtraInput()), torch.ones(2, 2, device=device)
    fuse_all(InTurn, ops.register_backward_fusion)
    with pytest.raises(ValueError, match="cannot broadcast"):
        model(x, x[0])
    with pytest.raises(TypeError, match="ConstantScale takes no op_kwargs"):
        model(x, x, op_kwargs={0: {"scale": 1}})
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="would skip the hooks of ConstantScale"):
        model(x, x)


def test_a_parametrized_weight_is_refused(device):
    """Its stored parameter would get the gradient of the computed one."""
    linear = torch.nn.utils.parametrize.register_parametrization(
        ops.BasicLinear(32, 16, device=device), "weight", torch.nn.Tanh()
    )
    fuse_all(LinearSiLU)
    with pytest.raises(NotImplementedError, match="in one pass only, which would skip its parametrization's gradient"):
        ops.Sequential(linear, ops.SiLU())(torch.randn(8, 32, device=device))
