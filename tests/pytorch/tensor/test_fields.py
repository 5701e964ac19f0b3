"""Storages and tensors that are built from their fields, and saving them for backward."""

import copy
import io
import random
import weakref

import pytest
import torch
from support.common import assert_identical, error, under

import ottava
import ottava.pytorch as te
from ottava.common import recipe

E4M3, E5M2, E2M1 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2, te.DType.kFloat4E2M1
BOTH = {"rowwise": True, "columnwise": True}
STORAGES = {
    te.Float8Tensor: te.Float8TensorStorage,
    te.Float8BlockwiseQTensor: te.Float8BlockwiseQTensorStorage,
    te.MXFP8Tensor: te.MXFP8TensorStorage,
    te.NVFP4Tensor: te.NVFP4TensorStorage,
}


def swizzling(quantizer):
    quantizer.optimize_for_gemm = True
    return quantizer


QUANTIZERS = {
    "current": lambda: te.Float8CurrentScalingQuantizer(E5M2, None),
    "block1d": lambda: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH),
    "block2d": lambda: te.Float8BlockQuantizer(E4M3, **BOTH),
    "mxfp8": lambda: te.MXFP8Quantizer(E4M3),
    "mxfp8-swizzled": lambda: swizzling(te.MXFP8Quantizer(E4M3)),
    "nvfp4": te.NVFP4Quantizer,
    "nvfp4-swizzled": lambda: swizzling(te.NVFP4Quantizer()),
    "nvfp4-rows": lambda: te.NVFP4Quantizer(row_scaled_nvfp4=True, nvfp4_use_4over6=True, nvfp4_e4m3_max=256),
}
every_format = pytest.mark.parametrize("name", QUANTIZERS)


def fields_of(q):
    """The keywords that describe `q`, with contiguous copies of its buffers."""
    if isinstance(q, te.Float8TensorStorage):
        names = {"data": "data", "data_transpose": "transpose", "fp8_scale_inv": "scale_inv", "fp8_dtype": "fp8_dtype"}
    else:
        names = [f"{side}_{part}" for side in BOTH for part in ("data", "scale_inv")]
        names += ["is_2D_scaled" if isinstance(q, te.Float8BlockwiseQTensorStorage) else "with_gemm_swizzled_scales"]
        names += ["fp4_dtype", "amax_rowwise", "amax_columnwise"] if hasattr(q, "_fp4_dtype") else ["fp8_dtype"]
        names = dict(zip(names, names))
    fields = {keyword: getattr(q, f"_{field}") for keyword, field in names.items()}
    dense = lambda value: value.clone(memory_format=torch.contiguous_format)
    return {keyword: dense(value) if torch.is_tensor(value) else value for keyword, value in fields.items()}


def both_values(q):
    columns = q.detach() if torch.is_tensor(q) else copy.copy(q)
    columns.update_usage(rowwise_usage=False)
    return q.dequantize(dtype=torch.float32), columns.dequantize(dtype=torch.float32)


def storage_of(q, quantizer=None):
    return STORAGES[type(q)](**fields_of(q), quantizer=quantizer)


@every_format
def test_fields_rebuild_a_tensor_of_any_shape_and_take_its_writes(device, name):
    quantizer, draw = QUANTIZERS[name](), random.Random(name)
    for shape in [(128, 128), (2, 3, 2 * draw.randrange(1, 80)), (2 * draw.randrange(1, 80), 48)]:
        x = torch.randn(shape, device=device)
        q, other = quantizer(x), quantizer(x.flip(-1) * 5)
        fields = fields_of(q)
        built = type(q)(shape=shape, dtype=torch.bfloat16, quantizer=quantizer, **fields)
        storage = STORAGES[type(q)](quantizer=quantizer, **fields)
        assert (built.shape, built.dtype, built.device) == (shape, torch.bfloat16, x.device)
        assert isinstance(built, type(storage)) and isinstance(storage, te.QuantizedTensorStorage)
        assert not torch.is_tensor(storage)
        assert_identical([both_values(built), both_values(storage)], [both_values(q)] * 2)
        quantizer.update_quantized(x.flip(-1) * 5, built)
        assert_identical(both_values(storage), both_values(other))  # they share the buffers
        saved = io.BytesIO()
        torch.save(built, saved)
        assert_identical(both_values(torch.load(io.BytesIO(saved.getvalue()))), both_values(other))


def test_values_are_codes_times_scales(device):
    codes = torch.randint(0x7E, (64, 96), dtype=torch.uint8, device=device)
    values, options = codes.view(torch.float8_e4m3fn).double(), {"fp8_dtype": E4M3, "quantizer": None}
    one = te.Float8TensorStorage(data=codes, fp8_scale_inv=torch.tensor([0.25], device=device), **options)
    assert_identical(one.dequantize().double(), values / 4)

    exponents = torch.randint(120, 134, (2, 96), dtype=torch.uint8, device=device)
    options |= {"rowwise_data": None, "rowwise_scale_inv": None}
    columns = {"columnwise_data": codes, "columnwise_scale_inv": exponents, "with_gemm_swizzled_scales": False}
    scales = torch.tensor([[2.0 ** (e - 127) for e in row] for row in exponents.tolist()], device=device)
    got = te.MXFP8TensorStorage(**columns, **options).dequantize()
    assert_identical(got.double(), values * scales.repeat_interleave(32, 0))

    scales = torch.rand(1, 96, device=device)
    columns = {"columnwise_data": codes.T.contiguous(), "columnwise_scale_inv": scales, "is_2D_scaled": False}
    assert error(te.Float8BlockwiseQTensorStorage(**columns, **options).dequantize(), values * scales.double()) < 1e-7


def test_a_shard_of_codes_is_written_and_its_neighbours_are_not(device):
    """As Megatron-Core's optimizer builds one."""
    scale, amax = torch.full((1,), 4.0, device=device), torch.zeros(1, device=device)
    quantizer, whole = te.Float8Quantizer(scale, amax, E4M3), torch.full((40,), 7, dtype=torch.uint8, device=device)
    fields = {"data": whole[3:26], "fp8_scale_inv": torch.ones(1, device=device), "fp8_dtype": E4M3}
    shard = te.Float8Tensor(shape=(23,), dtype=torch.float32, requires_grad=False, quantizer=quantizer, **fields)
    x = torch.randn(23, device=device)
    quantizer.update_quantized(x, shard)
    assert_identical(whole[3:26], (4 * x).to(torch.float8_e4m3fn).view(torch.uint8))
    assert (whole[:3] == 7).all() and (whole[26:] == 7).all()
    assert fields["fp8_scale_inv"] == 0.25 and amax == x.abs().max()
    shard.update_usage(columnwise_usage=True)
    assert_identical(shard._transpose, whole[3:26, None])


@pytest.mark.parametrize(("width", "casts"), [(64, 1), (40, 2)])
def test_a_layer_casts_a_built_input_again_only_if_it_lacks_padding(device, width, casts):
    layer, q = te.Linear(width, 32, device=device), QUANTIZERS["mxfp8"]()(torch.randn(32, width, device=device))
    built = te.MXFP8Tensor(q.shape, q.dtype, requires_grad=True, quantizer=None, **fields_of(q))
    with under(recipe.MXFP8BlockScaling()):
        with ottava.explain() as report:
            got = layer(built)
        assert_identical(got, layer(q))
    assert sum(count for decision, count in report.calls.items() if decision.op == "cast") == casts
    got.sum().backward()
    assert error(built.grad, layer.weight.double().sum(0).expand(32, width)) < 0.05


def test_a_tensor_of_no_format_holds_plain_values(device):
    bare, x = te.QuantizedTensor((2, 3), torch.float32, device=device), torch.randn(2, 3, device=device)
    assert not bare.any() and te.QuantizedTensor(shape=(2,), dtype=torch.float16, requires_grad=True).requires_grad
    assert_identical(bare.quantize_(x).dequantize(), x)
    for build in (te.QuantizedTensorStorage, lambda: type("Mine", (te.QuantizedTensor,), {})((2,), torch.float32)):
        with pytest.raises(TypeError, match="has no format"):
            build()


BYTES = lambda *shape: torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("current", {"data": None, "data_transpose": None}, "data and data_transpose are both None"),
        ("current", {"data": torch.zeros(24, 64)}, "data is torch.float32; pass a tensor of torch.uint8"),
        ("current", {"data": BYTES(64, 24)}, r"data has shape \(64, 24\); pass one that flattens to \(24, 64\)"),
        ("current", {"data": BYTES(4, 6, 64).transpose(0, 1)}, "make it contiguous"),
        ("current", {"fp8_scale_inv": torch.ones(2)}, "fp8_scale_inv has shape .* of one element"),
        ("current", {"fp8_scale_inv": torch.ones(1, device="meta")}, "are on cpu and meta"),
        ("current", {"fp8_dtype": E2M1}, "fp8_dtype=.* must be DType.kFloat8E4M3 or"),
        ("current", {"fp8_dtype": E4M3}, "quantizer makes e5m2/tensor, but the other arguments say e4m3/tensor"),
        ("current", {"device": "meta"}, "the codes are on cpu"),
        ("current", {"quantizer": "fp8"}, "quantizer is a str"),
        ("block2d", {"is_2D_scaled": False}, "quantizer makes e4m3/128x128"),
        ("mxfp8", {"rowwise_scale_inv": None}, "rowwise_scale_inv is None"),
        ("mxfp8", {"columnwise_scale_inv": BYTES(64, 1)}, r"of at least \(1, 64\)"),
        ("mxfp8-swizzled", {"rowwise_scale_inv": BYTES(24, 2)}, r"contiguous and of shape \(128, 4\)"),
        ("nvfp4-rows", {"quantizer": None}, r"amax_rowwise has shape \(24,\); pass one of shape \(1,\)"),
        ("nvfp4", {"quantizer": te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True)}, "transform of 24 rows"),
    ],
)
def test_bad_fields(name, change, message):
    quantizer = QUANTIZERS[name]()
    q = quantizer(torch.randn(24, 64, device="cpu"))
    with pytest.raises((TypeError, ValueError), match=message):
        type(q)(q.shape, q.dtype, **fields_of(q) | {"quantizer": quantizer} | change)


@pytest.mark.parametrize("name", ["current", "block1d", "mxfp8", "nvfp4"])
def test_autograd_alone_holds_what_a_storage_saves(device, name):
    x, weight = torch.randn(32, 64, device=device), torch.randn(64, device=device, requires_grad=True)
    q, seen = QUANTIZERS[name]()(x), {}

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            storage = storage_of(q)
            y = storage.dequantize() @ weight
            tensors, ctx.objects = te.prepare_for_saving(weight, storage, None, q, storage)
            ctx.save_for_backward(*tensors, x)
            seen.update(storage=storage, codes=weakref.ref(tensors[1].untyped_storage()))
            return y

        @staticmethod
        def backward(ctx, grad):
            items, rest = te.restore_from_saved(ctx.objects, ctx.saved_tensors, return_saved_tensors=True)
            assert [*map(id, [*items, *rest])] == [*map(id, (weight, seen["storage"], None, q, seen["storage"], x))]
            return grad @ items[1].dequantize()

    y = Product.apply(weight).sum()
    assert not any(torch.is_tensor(value) for value in fields_of(seen["storage"]).values())
    with pytest.raises(RuntimeError, match="call restore_from_saved first"):
        seen["storage"].dequantize()
    for _ in range(2):
        assert error(torch.autograd.grad(y, weight, retain_graph=True)[0], q.dequantize().double().sum(0)) < 1e-5
    del y, seen["storage"]
    assert seen["codes"]() is None


def test_saving_refuses_what_it_could_not_restore(device):
    q = QUANTIZERS["mxfp8"]()(torch.randn(32, 32, device=device))
    storage = storage_of(q)
    with pytest.raises(TypeError, match="items has a str"):
        te.prepare_for_saving(storage, "weight")
    with pytest.raises(RuntimeError, match="has saved no buffers"):
        storage.restore_from_saved([])
    tensors, objects = te.prepare_for_saving(storage)
    with pytest.raises(ValueError, match="tensors has 3 left where 4 are needed"):
        te.restore_from_saved(objects, tensors[:3])
    assert te.restore_from_saved(objects, tensors) == [storage]
    assert len(q.prepare_for_saving()[0]) == 4  # a tensor stays whole
    assert_identical(both_values(storage), both_values(q))
