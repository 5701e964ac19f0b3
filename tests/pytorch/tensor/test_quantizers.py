"""What quantizers and quantized tensors do besides quantizing."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from support.common import assert_identical, error

import ottava
import ottava.pytorch as te

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}
QUANTIZERS = {
    "delayed": lambda device: te.Float8Quantizer(
        torch.full((1,), 9.0, device=device), torch.zeros(1, device=device), E4M3
    ),
    "current": lambda device: te.Float8CurrentScalingQuantizer(E5M2, device),
    "block1d": lambda device: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH),
    "block2d": lambda device: te.Float8BlockQuantizer(E4M3, **BOTH),
    "mxfp8": lambda device: te.MXFP8Quantizer(E4M3),
    "nvfp4": lambda device: te.NVFP4Quantizer(),
    "hybrid": lambda device: te.HybridQuantizer(
        rowwise_quantizer=te.MXFP8Quantizer(E4M3), columnwise_quantizer=te.IdentityQuantizer()
    ),
}


@pytest.fixture(params=QUANTIZERS)
def quantizer(request, device):
    return QUANTIZERS[request.param](device)


def both_values(q):
    columns = q.detach()
    columns.update_usage(rowwise_usage=False)
    return q.float(), columns.float()


@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("width", [2048, 4096])
@pytest.mark.parametrize("gaps", [(4, 0), (0, 16), (4, 16), (3, 5)])
def test_scales_go_to_the_callers_buffers_whatever_their_pitch(kernel_device, element, width, gaps):
    x, quantizer = torch.randn(64, width, device=kernel_device).bfloat16(), te.MXFP8Quantizer(element)
    x *= 2.0 ** torch.randint(-8, 8, (64, width // 32), device=kernel_device).repeat_interleave(32, 1)
    shapes = (64, width // 32 + gaps[0]), (2, width + gaps[1])
    rows, columns = (torch.full(shape, 0xAB, dtype=torch.uint8, device=kernel_device) for shape in shapes)
    out = quantizer.make_empty(x.shape, dtype=x.dtype, rowwise_scale_inv=rows, columnwise_scale_inv=columns)
    with ottava.explain() as report:
        assert quantizer.quantize(x, out=out) is out
    assert report.backends("cast") in ({"gluon"}, {"triton"})
    with ottava.force(cast="reference"):
        want = quantizer(x)
    assert_identical([out._rowwise_data, out._columnwise_data], [want._rowwise_data, want._columnwise_data])
    assert_identical(rows[:, : width // 32], want._rowwise_scale_inv[:64])
    assert_identical(columns[:, :width], want._columnwise_scale_inv[:2])
    assert (rows[:, width // 32 :] == 0xAB).all() and (columns[:, width:] == 0xAB).all()
    assert_identical(both_values(out), both_values(want))


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (torch.zeros(64, 3, dtype=torch.uint8), r"\(64, 3\), which is too small; it needs at least \(64, 4\)"),
        (torch.zeros(63, 4, dtype=torch.uint8), "too small"),
        (torch.zeros(64, 4), "2-D torch.float32; pass a 2-D torch.uint8"),
        (torch.zeros(256, dtype=torch.uint8), "1-D"),
        (torch.zeros(1, 4, dtype=torch.uint8).expand(64, 4), "would overlap"),
        (torch.zeros(64, 4, dtype=torch.uint8, device="meta"), "is on meta"),
    ],
)
def test_unfit_scale_buffers_are_refused(buffer, message):
    with pytest.raises(ValueError, match=f"rowwise_scale_inv.*{message}"):
        te.MXFP8Quantizer(E4M3).make_empty((64, 128), device="cpu", rowwise_scale_inv=buffer)


def test_layouts_are_transformer_engines(device):
    x = torch.randn(2, 80, 384, device=device)
    fields = ("_rowwise_data", "_columnwise_data", "_rowwise_scale_inv", "_columnwise_scale_inv")
    shapes = {
        name: [getattr(QUANTIZERS[name](device)(x), field).shape for field in fields] for name in list(QUANTIZERS)[2:6]
    }
    assert shapes == {
        "block1d": [(2, 80, 384), (384, 160), (3, 160), (2, 384)],
        "block2d": [(2, 80, 384), (384, 160), (2, 4), (3, 4)],
        "mxfp8": [(2, 80, 384), (2, 80, 384), (256, 12), (8, 384)],
        "nvfp4": [(2, 80, 192), (384, 80), (256, 24), (384, 12)],
    }


@pytest.mark.parametrize("shape", [(), (5,), (0, 8), (3, 0), (3, 7, 33)])
def test_any_shape(device, quantizer, shape):
    x = torch.randn(shape, device=device)
    q = quantizer(x)
    assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    assert all(error(values, x) < 0.15 for values in both_values(q))


def test_quantizing_into_an_empty_tensor(device, quantizer):
    x = torch.randn(40, 72, device=device)
    out = quantizer.make_empty(x.shape, device=device)
    assert_identical(both_values(quantizer.quantize(x, out=out)), both_values(quantizer(x)))
    for flag, want in ((1.0, x), (0.0, -3 * x)):
        quantizer.update_quantized(-3 * x, out, noop_flag=torch.full((1,), flag, device=device))
        assert_identical(both_values(out), both_values(quantizer(want)))


def test_the_noop_flag_is_read_on_the_device(device, quantizer):
    x = torch.randn(40, 72, device=device)
    q = quantizer(x)
    for flag, want in ((1.0, x), (0.0, -3 * x)):
        assert q.quantize_(-3 * x, noop_flag=torch.full((1,), flag, device=device)) is q
        assert_identical(both_values(q), both_values(quantizer(want)))
    with pytest.raises(ValueError, match=r"noop_flag is of shape \(2,\)"):
        q.quantize_(x, noop_flag=x[0, :2])
    assert_identical(both_values(q), both_values(quantizer(-3 * x)))


def test_the_host_never_reads_the_noop_flag(device, quantizer):
    """Meta tensors have no values to read."""
    x, flag = torch.empty(40, 72, device="meta"), torch.empty(1, device="meta")
    q = quantizer.make_empty(x.shape, device=device).to("meta")
    assert q.quantize_(x, noop_flag=flag) is q


def test_a_skipped_cast_leaves_the_quantizers_state(device):
    x, (scale, amax, peak) = torch.randn(8, 32, device=device), torch.ones(3, 1, device=device)
    current = te.Float8CurrentScalingQuantizer(E4M3, device, scale=scale, amax=amax)
    for quantizer in (current, te.Float8Quantizer(scale, peak, E4M3)):
        quantizer.make_empty(x.shape, device=device).quantize_(9 * x, noop_flag=torch.ones(1, device=device))
    assert scale == amax == peak == 1


def test_nvfp4_takes_the_keywords_of_2_21(device):
    x, quantizer = torch.randn(16, 32, device=device), te.NVFP4Quantizer(scale_dtype=E4M3, nvfp4_e4m3_max=0)
    assert_identical(both_values(quantizer(x)), both_values(te.NVFP4Quantizer(nvfp4_e4m3_max=448)(x)))
    assert not te.NVFP4Quantizer(te.DType.kFloat4E2M1, False).rowwise_usage
    with pytest.raises(TypeError, match="pass scale_dtype, and what follows it, by keyword"):
        te.NVFP4Quantizer(te.DType.kFloat4E2M1, E4M3, True, False)
    with pytest.raises(ValueError, match=r"scale_dtype=.* must be DType\.kFloat8E4M3"):
        te.NVFP4Quantizer(scale_dtype=E5M2)


def test_numpy_settings_do_not_reach_the_schemes_that_quantizers_share():
    nvfp4 = te.NVFP4Quantizer(stochastic_rounding=np.array(True))
    block = te.Float8BlockQuantizer(te.DType.kFloat8E4M3, rowwise=True, columnwise=True, amax_epsilon=np.float32(0.25))
    assert nvfp4.casts().rowwise.stochastic is True and type(block.casts().rowwise.epsilon) is float


def test_out_must_match(device):
    out, x = te.MXFP8Quantizer(E4M3).make_empty((32, 32), device=device), torch.randn(32, 32, device=device)
    with pytest.raises(ValueError, match="holds e4m3/1x32 e8m0, not e5m2/1x32"):
        te.MXFP8Quantizer(E5M2).quantize(x, out=out)
    with pytest.raises(ValueError, match=r"out is \(32, 32\)"):
        te.MXFP8Quantizer(E4M3).quantize(x[:8], out=out)


def test_gradients_pass_straight_through(device, quantizer):
    x = torch.randn(8, 32, device=device, requires_grad=True)
    (3 * quantizer(x) + quantizer(x).dequantize()).sum().backward()
    assert (x.grad == 4).all()


def test_ops_dequantize_and_in_place_ops_requantize(device, quantizer):
    q = quantizer(torch.randn(4, 8, 32, device=device))
    values, alias, clone = q.float(), q.view(-1, 32), q.clone()
    assert type(q + 1) is torch.Tensor and type(alias) is type(clone) is type(q)
    assert_identical(
        [q + 1, q.reshape(4, -1), q.to(torch.float64).float()], [values + 1, values.reshape(4, -1), values]
    )
    assert q.mul_(-2) is q
    assert_identical(both_values(q), both_values(quantizer(-2 * values)))
    assert_identical([alias.float().view(q.shape), clone.float()], [q.float(), values])
    q[1] = 0
    assert not q[1].any() and q[0].any()
    assert_identical(both_values(q.copy_(clone)), both_values(clone))


def test_saved_tensors_keep_their_codes_and_need_no_unsafe_pickle(device, quantizer):
    q, file = quantizer(torch.randn(40, 72, device=device)), io.BytesIO()
    torch.save({"q": q}, file)
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=True)["q"], copy.deepcopy(q), q.cpu().to(device)):
        assert type(twin) is type(q)
        assert_identical(both_values(twin), both_values(q))
        assert_identical(both_values(twin.clone().add_(1)), both_values(q.clone().add_(1)))


def test_format_1_opens():
    stored = torch.load(Path(__file__).parents[2] / "formats" / "quantized-1.pt", weights_only=True)
    assert stored.keys() == QUANTIZERS.keys()
    for q, values in stored.values():
        assert_identical(both_values(q), values)


@pytest.mark.parametrize("name", ["current", "block2d", "mxfp8"])
def test_a_dropped_copy_returns_only_if_it_is_a_transpose(device, name):
    q = QUANTIZERS[name](device)(torch.randn(130, 200, device=device))
    want = both_values(q)
    q.update_usage(columnwise_usage=False)
    if name == "mxfp8":
        with pytest.raises(ValueError, match="quantize again"):
            q.update_usage(columnwise_usage=True)
    else:
        q.update_usage(columnwise_usage=True)
        assert_identical(both_values(q), want)


def test_a_delayed_quantizer_records_the_largest_amax(device):
    quantizer = QUANTIZERS["delayed"](device)
    quantizer(torch.full((2, 2), -3.0, device=device))
    quantizer(torch.full((2, 2), 2.0, device=device))
    assert quantizer.amax == 3
    quantizer.calibrate(torch.full((2, 2), 5.0, device=device))
    assert quantizer.amax == 5


def test_current_scaling_shows_or_takes_its_amax(device):
    scale, amax, x = (
        torch.zeros(1, device=device),
        torch.zeros(1, device=device),
        torch.full((2, 2), 7.0, device=device),
    )
    te.Float8CurrentScalingQuantizer(E4M3, device, scale=scale, amax=amax)(x)
    assert (scale.item(), amax.item()) == (64, 7)
    assert te.Float8CurrentScalingQuantizer(E4M3, device, amax=2 * amax, use_existing_amax=True)(x)._scale_inv == 1 / 32


def test_a_hybrid_can_start_its_columns_from_its_rows(device):
    x, first, second = torch.randn(32, 64, device=device), te.NVFP4Quantizer(), te.MXFP8Quantizer(E4M3)
    hybrid = te.HybridQuantizer(
        rowwise_quantizer=first, columnwise_quantizer=second, columnwise_source="rowwise_dequantized"
    )
    assert_identical(both_values(hybrid(x)), (first(x).float(), both_values(second(first(x).float()))[1]))
