"""`Sequential`: the dense fusions against the unfused operations, and the hooks for users' own."""

import copy

import pytest
import torch
from support.common import assert_identical, error, step
from support.experts import FORMATS, randomized

import ottava
import ottava.pytorch as te
from ottava.pytorch import ops

PATTERNS = {
    "linear: LayerNorm, BasicLinear, Bias": lambda: [ops.LayerNorm(32), ops.Linear(32, 48)],
    "MLP: RMSNorm, BasicLinear, Bias, SwiGLU, BasicLinear, Bias": lambda: [
        te.RMSNorm(32), ops.Linear(32, 64), ops.SwiGLU(glu_interleave_size=8), ops.Linear(32, 16)
    ],
    "MLP: BasicLinear, GELU, BasicLinear": lambda: [ops.BasicLinear(32, 40), ops.GELU(), ops.BasicLinear(40, 16)],
}  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_fused_equals_unfused(device, pattern, name):
    fused = randomized(ops.Sequential(*PATTERNS[pattern]())).to(device)
    unfused = copy.deepcopy(fused)
    for key, bias in (*fused.named_parameters(), *unfused.named_parameters()):
        if "bias" in key:  # a quantized GEMM takes its bias in BF16
            bias.data = bias.data.bfloat16().float()
    for _ in range(1 + 2 * ("delayed" in name)):
        x = torch.randn(3, 7, 32, device=device)
        with ottava.explain() as report:
            got = step(fused, x, FORMATS[name]())
        with ottava.force(fusion="unfused"):
            want = step(unfused, x, FORMATS[name]())
    assert [(d.problem, d.backend) for d in report if d.op == "fusion"] == [(pattern, "fused")]
    assert max(error(got[key], want[key]) for key in want) < (5e-3 if x.is_cuda else 1e-5)  # a rounding may flip
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict())


def test_extra_inputs_outputs_and_ordinary_modules(device):
    model = ops.Sequential(ops.MakeExtraOutput(in_place=True), torch.nn.Tanh(), ops.ScaledSReLU())
    model.append(ops.AddExtraInput(in_place=True))
    x, scales, residual = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 8), 4, (4, 8)))
    y, again = model(x, scales, residual)
    got, want = y + again, x.tanh().relu().square() * scales[:, None] + residual + x
    grads = (torch.autograd.grad(out.square().sum(), (x, scales, residual)) for out in (got, want))
    torch.testing.assert_close(*grads)
    assert isinstance(model[1:], ops.Sequential) and isinstance(model.pop(1), torch.nn.Tanh) and len(model) == 3


def test_a_nested_sequential_passes_extras_on():
    inner = ops.Sequential(ops.AddExtraInput(), ops.MakeExtraOutput())
    model = ops.Sequential(ops.MakeExtraOutput(), inner, ops.AddExtraInput())
    for run in (model, torch.compile(model, fullgraph=True, backend="eager")):
        assert [y.item() for y in run(*torch.tensor([1.0, 10.0, 100.0]))] == [111, 1, 11]


def test_declining_is_explained(device):
    model = ops.Sequential(ops.RMSNorm(8), ops.Linear(8, 8), ops.ReLU(cache_quantized_input=True), ops.Linear(8, 8))
    x, calls = torch.randn(4, 8, device=device), []
    with ottava.explain() as report:
        want = model.to(device)(x)
        model[0].register_forward_hook(lambda *_: calls.append(1))
        torch.testing.assert_close(model(x), want)
    assert "cache_quantized_input" in str(report) and "would skip the hooks of RMSNorm" in str(report) and calls == [1]


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_compiles_whole(device, name):
    eager = ottava.prepare(ops.Sequential(*[*PATTERNS.values()][1](), ops.SiLU()).to(device), FORMATS[name]())
    twin = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for x in torch.randn(2, 9, 32, device=device):
        results = [
            (y := f(x), torch.autograd.grad(y.sum(), [*m.parameters()])) for f, m in ((eager, eager), (compiled, twin))
        ]
        assert_identical(*results)
    assert_identical(twin.state_dict(), eager.state_dict())


class Gain(ops.BasicOperation):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def op_forward(self, ctx, input_, *, prev_op_grad_output_quantizer, next_op_input_quantizer, shift=0):
        ctx.save_for_backward(input_)
        return input_ * self.gain + shift

    def op_backward(self, ctx, grad_output):
        return grad_output * self.gain, [(grad_output * ctx.saved_tensors[0]).sum()]


class TwoGains(ops.FusedOperation):
    def __init__(self, basic_ops, log):
        super().__init__(basic_ops)
        self.log = log

    def fuser_forward(self, basic_op_ctxs, input_, **_):
        self.log.append("forward")
        for ctx, op in zip(basic_op_ctxs, self.basic_ops):
            ctx.save_for_backward(input_)
            input_ = input_ * op.gain
        return input_, [(), ()]

    def fuser_backward(self, basic_op_ctxs, grad_output, **_):
        self.log.append("backward")
        (a, b), total = (op.gain for op in self.basic_ops), (grad_output * basic_op_ctxs[0].saved_tensors[0]).sum()
        return grad_output * a * b, [[total * b], [total * a]], [(), ()]


def test_own_operation():
    model, x = ops.Sequential(Gain(2.0), Gain(3.0)), torch.ones(4)
    got = step(model, x, call=lambda x: model(x, op_kwargs={0: {"shift": 1}, model[1]: {"shift": 10}}), grad=x)
    assert [got[key].sum().item() for key in ("out", "x", "0.gain", "1.gain")] == [76, 24, 12, 12]


@pytest.mark.parametrize("passes", ["forward", "backward", "forward_backward"])
def test_own_fusion(passes):
    model, x, log = ops.Sequential(ops.ConstantScale(2), Gain(2.0), Gain(3.0), ops.ReLU()), torch.randn(4, 4), []
    want, recipes = step(model, x), []

    def fuse(found, *, recipe):
        recipes.append(type(recipe).__name__)
        return [found[0], TwoGains(found[1:3], log), found[3]]

    getattr(ops, f"register_{passes}_fusion")(fuse)
    torch.testing.assert_close(step(model, x, "block"), want)
    assert log == passes.split("_") and recipes == ["Float8BlockScaling"]


def test_faulty_fusions():
    model = ops.Sequential(ops.Dropout(0.5), Gain(2.0))
    ops.register_forward_fusion(lambda found, recipe: [TwoGains(found, [])])
    with pytest.raises(NotImplementedError, match="Dropout in one pass only"):
        model(torch.ones(2))
    ops.register_forward_fusion(lambda found, recipe: found[1:], prepend=True)
    with pytest.raises(ValueError, match="keep them all"):
        model(torch.ones(2))


def test_no_override_is_skipped(device):
    with pytest.raises(TypeError, match="never calls op_forward; override forward"):
        type("Mine", (ops.GELU,), {"op_forward": lambda *_: None})
    model, x = ops.Sequential(ops.RMSNorm(8, device=device), ops.BasicLinear(8, 8)), torch.randn(2, 8, device=device)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    assert seen == [*model, model]
    model[0].forward = torch.zeros_like
    assert not model(x).any()
