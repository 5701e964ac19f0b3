"""NVFP4's 4-over-6 and row scaling: the kernels against the reference, and layers against float64.

The parity cases hold the reference to Transformer Engine's values.
"""

import io

import pytest
import torch
from support.common import assert_identical, error, kernel_error, output_grad, step
from support.experts import expert_mlp, expert_step

import ottava
import ottava.pytorch as te
from ottava.common.formats import E2M1, Scheme
from ottava.common.recipe import NVFP4BlockScaling
from ottava.kernels.operands import Grouped, Product, Request
from ottava.pytorch.functional import slabs
from ottava.pytorch.functional.cast import cast, measure, values_of
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.linear import codes

PLAIN = Scheme(E2M1, (1, 16), "e4m3", keep_nonfinite=True)
SCHEMES = {
    "rows": PLAIN._replace(row_scaled=True),
    "2d-mse": PLAIN._replace(block=(16, 16), four_over_six="MSE"),
    "both": PLAIN._replace(four_over_six="MAE", factor_max=256.0, row_scaled=True),
}
CASTS = ("cast", "amax", "grouped_cast", "grouped_amax")
EVERYTHING = {"nvfp4_4over6": "all", "row_scaled_activation": True, "disable_rht": True}


def spread(rows, columns, device):
    x = torch.randn(rows, columns) * 2.0 ** (torch.arange(rows) % 24 - 18)[:, None]
    x[3], x[:, 16:32] = 0, 0
    return x.to(device, torch.bfloat16)


def both_copies(source, scheme, backend, **layout):
    with ottava.force(**dict.fromkeys(CASTS, backend)):
        return cast(source, Request(scheme, scheme, **layout), measure(source, scheme, scheme))


def decoded(source, scheme, backend="reference", **layout):
    return values_of(both_copies(source, scheme, backend, **layout))


@pytest.mark.parametrize("name", SCHEMES)
def test_the_kernel_matches_the_reference(kernel_device, name):
    x = spread(*((2001, 1000) if kernel_device.type == "cuda" else (37, 70)), kernel_device)
    assert_identical(decoded(x, SCHEMES[name], "triton"), decoded(x, SCHEMES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["decoded", "swizzled"])
def test_each_group_is_cast_alone(kernel_device, layout):
    x, scheme = spread(40, 48, kernel_device), SCHEMES["both"]
    source = Grouped(x, slabs.groups_of(torch.tensor([5, 35], device=kernel_device), 40))
    parts = [decoded(part, scheme) for part in x.split([5, 35])]
    want = torch.cat([rows[:, :48] for rows, _ in parts]), torch.cat([c.T[: len(r)] for r, c in parts])
    for backend in ("triton", "reference"):
        for got, values in zip(decoded(source, scheme, backend, **{layout: True}), want):
            torch.testing.assert_close(got[:, :48], values, rtol=3e-7, atol=0)  # two scales, in another order


def test_four_over_six_loses_less_and_row_scaling_keeps_small_rows(device):
    x = torch.randn(64, 256, device=device)
    plain, chosen = (decoded(x, scheme)[0] - x for scheme in (PLAIN, PLAIN._replace(four_over_six="MSE")))
    plain, chosen = (wrong.view(-1, 16).square().sum(1) for wrong in (plain, chosen))
    assert (chosen <= plain * 1.0001).all() and chosen.sum() < 0.9 * plain.sum()
    x[0] *= 1e-9
    assert error(decoded(x, SCHEMES["rows"])[0][0], x[0]) < 0.15 and not decoded(x, PLAIN)[0][0].any()


def test_the_recipe_gives_each_operand_its_mode(monkeypatch):
    monkeypatch.setenv("NVTE_NVFP4_4OVER6_ERR_MODE", "mse")
    plan = NVFP4BlockScaling(**EVERYTHING, nvfp4_4over6_e4m3_use_256="weights").plan()
    modes = [casts.columnwise[-3:] for casts in (plan.input, plan.weight, plan.grad_output)]
    assert modes == [("MSE", 448, True), ("MSE", 256, False), (None, 448, False)]
    plan = NVFP4BlockScaling(nvfp4_4over6="weights").plan()
    assert plan.weight.rowwise.four_over_six and plan.input == NVFP4BlockScaling().plan().input


def test_the_environment_chooses_the_modes(monkeypatch):
    chosen = NVFP4BlockScaling(nvfp4_4over6="weights", nvfp4_4over6_e4m3_use_256="none").plan()
    monkeypatch.setenv("NVTE_NVFP4_4OVER6", "weights")
    assert NVFP4BlockScaling().plan().weight.rowwise.factor_max == 256
    monkeypatch.setenv("NVTE_NVFP4_4OVER6_E4M3_USE_256", "none")
    assert NVFP4BlockScaling().plan() == chosen and not chosen.input.rowwise.row_scaled
    monkeypatch.setenv("NVTE_NVFP4_ROW_SCALED_ACTIVATION", "1")
    assert NVFP4BlockScaling(disable_rht=True).plan().input.rowwise.row_scaled


def test_a_layer_multiplies_what_its_quantizers_give(kernel_device):
    recipe = NVFP4BlockScaling(**EVERYTHING, disable_stochastic_rounding=True)
    layer, x = te.Linear(48, 32, bias=False, device=kernel_device), spread(40, 48, kernel_device).float()
    with ottava.force(**dict.fromkeys(CASTS, "reference")), ottava.explain() as report:
        got = step(layer, x, recipe)
    assert "reference" not in report.backends("gemm")
    plan, dy = recipe.plan(), output_grad(got["out"])
    pairs = (x, plan.input), (layer.weight.detach(), plan.weight), (dy, plan.grad_output)
    (x, x_t), (w, w_t), (dy, dy_t) = ([v.double() for v in decoded(m, casts.rowwise)] for m, casts in pairs)
    for name, want in {"out": x @ w.T, "x": dy @ w_t.T, "weight": dy_t @ x_t.T}.items():
        assert kernel_error(got[name], want) < 1e-5


def test_experts_and_a_norm_take_both_modes(kernel_device):
    recipe = NVFP4BlockScaling(**EVERYTHING, disable_stochastic_rounding=True)
    x, experts = torch.randn(40, 32, device=kernel_device), expert_mlp(2, 32, 32, kernel_device)
    mlp = te.LayerNormMLP(32, 32, device=kernel_device)

    def results(**forced):
        with ottava.force(**dict.fromkeys(CASTS, "reference"), **forced):
            return [*expert_step(experts, x, [30, 10], x[:, 0], recipe).values(), *step(mlp, x, recipe).values()]

    for got, want in zip(results(), results(gemm="reference", grouped_gemm="reference")):
        assert error(got, want) < 5e-3  # a rounding may flip


def test_a_split_copy_keeps_the_amaxes_of_its_rows(device):
    copy = both_copies(spread(256, 32, device), SCHEMES["both"], "reference").rowwise
    with ottava.force(gemm="reference"):
        whole, *parts = (gemm(Product(a, copy, torch.float32)) for a in (copy, *codes.split(copy, 128)))
    assert kernel_error(torch.cat(parts), whole) < 1e-6


def test_a_tensor_remembers_its_modes(device):
    quantizer = te.NVFP4Quantizer(row_scaled_nvfp4=True, nvfp4_use_4over6=True, nvfp4_e4m3_max=256)
    x, file = spread(24, 64, device), io.BytesIO()
    tensor = quantizer(x)
    assert torch.equal(tensor._amax_rowwise, x.float().abs().amax(1))
    assert torch.equal(tensor._amax_columnwise, x.float().abs().amax(0))
    torch.save(quantizer.quantize(x, out=quantizer.make_empty(x.shape, dtype=x.dtype, device=device)), file)
    file.seek(0)
    assert_identical(torch.load(file).dequantize(), tensor.dequantize())
