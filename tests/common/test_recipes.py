"""Recipes, `autocast`, and the choice of backends."""

import threading

import pytest
import torch
from support.common import RECIPES, assert_identical, error, step, under

import ottava
import ottava.pytorch as te
from ottava.common import formats, recipe
from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import ROW, TENSOR, Scheme
from ottava.common.hardware import Hardware
from ottava.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, NVFP4BlockScaling

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2


@pytest.fixture
def run(device):
    x, state = torch.randn(32, 64, device=device), te.LayerNormMLP(64, 64, device=device).state_dict()

    def run(chosen):
        layer = te.LayerNormMLP(64, 64, name="mlp", device=device)
        layer.load_state_dict(state)
        return [step(layer, x, chosen) for _ in range(2)]

    return run


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: DelayedScaling(amax_histroy_len=4), TypeError, "'amax_histroy_len'; did you mean 'amax_history_len'"),
        (lambda: DelayedScaling(fp8_format=Format.E5M2), ValueError, "must be Format.E4M3 or Format.HYBRID"),
        (lambda: DelayedScaling(amax_history_len=0), ValueError, "amax_history_len=0"),
        (lambda: DelayedScaling(amax_compute_algo="mean"), ValueError, "amax_compute_algo='mean'"),
        (lambda: DelayedScaling(backward_override="dequantized"), ValueError, "must be None with delayed scaling"),
        (lambda: DelayedScaling(interval=2), ValueError, "interval=2"),
        (lambda: Float8CurrentScaling(backward_override="fp32"), ValueError, "backward_override='fp32'"),
        (lambda: Float8BlockScaling(w_block_scaling_dim=3), ValueError, "w_block_scaling_dim=3"),
        (lambda: NVFP4BlockScaling(nvfp4_4over6="all"), ValueError, "4-over-6 takes no Hadamard.*disable_rht=True"),
        (lambda: NVFP4BlockScaling(nvfp4_4over6="both"), ValueError, "nvfp4_4over6='both'"),
        (lambda: NVFP4BlockScaling(nvfp4_4over6_err_mode="L1"), ValueError, "nvfp4_4over6_err_mode='L1'"),
        (lambda: NVFP4BlockScaling(row_scaled_activation=True), ValueError, "row scaling takes no Hadamard"),
        (lambda: te.NVFP4Quantizer(nvfp4_e4m3_max=256), ValueError, "nvfp4_e4m3_max=256 must be 448"),
        (lambda: te.NVFP4Quantizer(row_scaled_nvfp4=True, with_2d_quantization=True), ValueError, "no 2-D blocks"),
        (lambda: te.NVFP4Quantizer(row_scaled_nvfp4=True, with_amax_reduction=True), ValueError, "ranks could share"),
        (lambda: recipe.CustomRecipe(print, quantization_alignment=0), ValueError, "quantization_alignment=0"),
        (lambda: Float8CurrentScaling(Format.E4M3), TypeError, "use_power_2_scales=.* must be of type bool"),
        (lambda: DelayedScaling(fp8_dpa="yes"), ValueError, "fp8_dpa='yes' must be False, True or 'always'"),
        (lambda: te.autocast(True, DelayedScaling()), TypeError, "calibrating is a DelayedScaling"),
        (lambda: te.autocast(recipe="fp8"), TypeError, "recipe='fp8' is not a recipe"),
        (lambda: te.autocast(DelayedScaling()), TypeError, r"pass a recipe as recipe="),
    ],
)
def test_bad_settings(make, kind, message):
    with pytest.raises(kind, match=message) as caught:
        make()
    assert "\n" not in str(caught.value)


def test_legacy_keywords_and_comparison_by_value():
    legacy = {"interval": 1, "override_linear_precision": (False, False, False), "params_dtype": None, "device": 0}
    assert DelayedScaling(**legacy) == DelayedScaling() != DelayedScaling(margin=1)


def test_predicates():
    predicates = [
        "delayed",
        "float8_current_scaling",
        "float8_per_tensor_scaling",
        "float8_block_scaling",
        "mxfp8",
        "nvfp4",
    ]
    held = {name: [p for p in predicates if getattr(RECIPES[name](), p)()] for name in ("current", "block", "mxfp4")}
    assert held == {"current": predicates[1:3], "block": ["float8_block_scaling"], "mxfp4": []}


def test_settings_do_what_they_say_even_when_changed_later(run):
    chosen = Float8CurrentScaling()
    default = run(chosen)
    chosen.use_power_2_scales = True
    assert_identical(run(chosen), run(Float8CurrentScaling(use_power_2_scales=True)))
    assert error(run(chosen)[0]["out"], default[0]["out"]) > 0.01
    chosen.fp8_quant_fwd_inp = recipe.QParams(amax_epsilon=2.0)
    assert chosen.plan().input.rowwise.epsilon == 2 and chosen.plan().weight.rowwise.rule == "pow2"
    assert Float8BlockScaling(use_f32_scales=True).plan().grad_output.rowwise.rule == "fp32"


def test_the_environment_sets_defaults(monkeypatch):
    monkeypatch.setenv("NVTE_NVFP4_DISABLE_RHT", "1")
    monkeypatch.setenv("NVTE_BACKWARD_OVERRIDE", "dequantized")
    assert NVFP4BlockScaling() == NVFP4BlockScaling(disable_rht=True, backward_override="dequantized")
    monkeypatch.setenv("NVTE_NVFP4_DISABLE_RHT", "yes")
    with pytest.raises(ValueError, match="NVTE_NVFP4_DISABLE_RHT='yes' must be 0 or 1"):
        NVFP4BlockScaling()


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("current", lambda role: te.Float8CurrentScalingQuantizer(E5M2 if "grad" in role.tensor_type else E4M3, None)),
        ("mxfp8", lambda role: te.MXFP8Quantizer(E4M3)),
        ("delayed", lambda role: recipe.DelayedScalingRequest(amax_history_len=4)),
        ("none", lambda role: te.IdentityQuantizer()),
    ],
)
def test_a_custom_recipe_can_rebuild_the_others(run, name, answer):
    roles = []
    assert_identical(run(recipe.CustomRecipe(lambda role: roles.append(role) or answer(role))), run(name))
    assert len(roles) == 10 and recipe.QuantizerRole("linear", "weight", "mlp.fc2") in roles


@pytest.mark.parametrize("module", [te, te.quantization])
def test_a_factory_finds_its_classes_beside_autocast(module):
    assert (module.QuantizerRole, module.DelayedScalingRequest) == (recipe.QuantizerRole, recipe.DelayedScalingRequest)
    assert isinstance(module.DelayedScalingRequest(), module.QuantizerRequest)
    with pytest.raises(TypeError, match=r"gave QuantizerRequest\(\) for the input"):
        recipe.CustomRecipe(lambda role: module.QuantizerRequest()).plan()


def test_a_users_own_quantizer(device):
    class Signs(te.Quantizer):
        def quantize_impl(self, tensor):
            return tensor.sign()

    chosen = recipe.CustomRecipe(lambda role: Signs(rowwise=True, columnwise=True))
    layer, (x, grad) = te.Linear(8, 8, bias=False, device=device), torch.randn(2, 8, 8, device=device)
    x_q, w_q, grad_q = x.sign(), layer.weight.detach().sign(), grad.sign()
    assert_identical(
        step(layer, x, chosen, grad=grad), {"out": x_q @ w_q.T, "x": grad_q @ w_q, "weight": grad_q.T @ x_q}
    )


def test_custom_recipes_that_cannot_work_say_why(run):
    with pytest.raises(TypeError, match="qfactory gave None for the input"):
        run(recipe.CustomRecipe(lambda role: None))
    lopsided = lambda role: te.NVFP4Quantizer(with_rht=role.tensor_type == "input", with_post_rht_amax=True)
    with pytest.raises(ValueError, match="agree on the Hadamard transform"):
        run(recipe.CustomRecipe(lopsided))


def test_autocast_nests_and_belongs_to_its_thread(device):
    layer, x, seen = te.Linear(32, 32, device=device), torch.randn(8, 32, device=device), []
    plain = layer(x)
    with te.autocast():
        with pytest.raises(KeyError), te.autocast(enabled=False):
            assert_identical(layer(x), plain)
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(layer(x)))
        thread.start()
        thread.join()
        default = layer(x)
    assert_identical([seen[0], layer(x)], [plain, plain])
    assert_identical(default, step(layer, x, te.get_default_recipe())["out"])
    assert error(default, plain) > 0.01


def test_every_recipe_is_available_and_says_if_it_is_emulated():
    native = te.get_device_compute_capability() >= (10, 0)
    available, reason = te.is_nvfp4_available(return_reason=True)
    assert available and ("emulated" in reason) != native
    assert te.is_nvfp4_available(native=True) is native and te.is_fp8_available() is True


def test_explain_gives_each_other_backends_reason(device):
    layer, x = te.LayerNormMLP(64, 64, device=device), torch.randn(8, 64, device=device)
    with ottava.explain() as report:
        step(layer, x, "mxfp8")
    with under("nvfp4"):
        layer(x)
    assert {decision.op for decision in report} == {"norm", "cast", "gemm", "norm_grad"}
    assert "e2m1" not in str(report) and "activation gradient -> rowwise e4m3/1x32" in str(report)
    assert report.emulated != te.is_mxfp8_available(native=True)
    assert all(
        decision.declined["torch"] == "takes no quantized operands" for decision in report if decision.op == "gemm"
    )


def test_the_choice_is_cached_and_total_failure_gives_every_reason():
    asked = []
    even = Backend("even", None, lambda n, hardware: asked.append(n) or ("is for even sizes" if n % 2 else None))
    op = Dispatcher("example", [even, Backend("small", None, lambda n, hardware: "stops at 5" if n > 5 else None)])
    assert [op.choose(n, Hardware("cpu")).name for n in (2, 3, 2)] == ["even", "small", "even"] and asked == [2, 3]
    with ottava.force(example="small"):
        assert op.choose(2, Hardware("cpu")).name == "small"
    with pytest.raises(ottava.BackendError, match="even is for even sizes; small stops at 5"):
        op.choose(7, Hardware("cpu"))
    with pytest.raises(ValueError, match="names no backend"), ottava.force(example="odd"):
        pass
    namesake = Dispatcher("example", [even])
    with pytest.raises(ottava.BackendError, match=r"another framework.*\['even'\]"), ottava.force(example="small"):
        namesake.choose(2, Hardware("cpu"))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (Scheme(formats.E4M3, (1, 64), "fp32"), "is no scheme"),
        (Scheme(formats.E2M1, ROW, "fp32"), "E2M1 elements need"),
        (Scheme(formats.E4M3, TENSOR, "delayed"), "derive it from DelayedScaling"),
    ],
)
def test_a_recipe_of_your_own_is_checked(scheme, message):
    class Mine(recipe.Recipe):
        def schemes(self):
            return scheme, scheme, scheme

    with pytest.raises(ValueError, match=message):
        Mine()
