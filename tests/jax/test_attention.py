"""`fused_attn` against its definition in FP64, on each backend, on one device and on four."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.for_jax import (
    attention,
    draw,
    error,
    to_torch,
    torch_grads,
    visibility,
    with_grads,
)
from support.mosaic_model import lowered_for_cuda

import ottava
import ottava.pytorch as te
from ottava.common.attention import Band
from ottava.common.dispatch import BackendError
from ottava.common.hardware import Hardware
from ottava.jax import MeshResource, sharding
from ottava.jax.attention import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    fused_attn,
    geometry,
    inverse_reorder_causal_load_balancing,
    is_fused_attn_kernel_available,
    make_swa_mask,
    pallas,
    parallel,
    reorder_causal_load_balancing,
    run_length_fill,
)
from ottava.jax.attention.records import Call, Geometry, Tokens
from ottava.jax.core import device
from ottava.jax.flax import Softmax
from ottava.jax.sharding import global_shard_guard
from ottava.jax.softmax import SoftmaxFusionType

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LIMITS = {jnp.float32: 2e-6, jnp.bfloat16: 8e-3, jnp.float16: 1e-3}
# For each row of the batch, the start and length of each sequence.
PADDED, OTHER_PADDED = [[(0, 37)], [(0, 7)]], [[(0, 20)], [(0, 0)]]
PACKED = [[(0, 9), (12, 1), (13, 30)], [(2, 46)]]
OTHER_PACKED = [[(1, 4), (8, 20), (30, 18)], [(0, 11)]]
LONG = [[(0, 70), (70, 401), (600, 113)], [(3, 717)]]


class Case(NamedTuple):
    mask: str = "causal"
    spans: list | None = None
    key_spans: list | None = None  # if they differ
    by_ids: bool = False
    lengths: tuple = (48, 48)
    heads: tuple = (4, 2)
    dims: tuple = (16, 16)
    window: tuple | None = None
    bias: tuple | None = None  # its type and its first two sizes
    softmax: str = "vanilla"
    hidden: str = ""  # an arbitrary mask, given as a "mask" or within the "bias"
    cudnn: bool = True  # whether cuDNN takes it on an H100

    @property
    def packed(self):
        return self.spans is not None and len(self.spans[0]) > 1

    def sides(self):
        return [
            self.spans or [[(0, self.lengths[0])]] * 2,
            self.key_spans or self.spans or [[(0, self.lengths[1])]] * 2,
        ]

    def descriptor(self, order=lambda x: x):
        if self.hidden == "mask":
            return self.arbitrary_mask()
        if self.spans is None:
            return None
        sides = [self._side(spans, length) for spans, length in zip(self.sides(), self.lengths)]
        lengths, offsets, ids, positions = zip(*sides) if self.key_spans else sides[0]
        if self.by_ids:
            return SequenceDescriptor.from_segment_ids_and_pos(*jax.tree.map(order, (ids, positions)))
        if self.packed:
            return SequenceDescriptor.from_seqlens_and_offsets(lengths, offsets)
        return SequenceDescriptor.from_seqlens(jax.tree.map(lambda x: x[:, 0], lengths))

    def _side(self, spans, length):
        (lengths, offsets), (ids, positions) = np.full((2, 2, 5), -1), np.zeros((2, 2, length), int)
        for row, sequences in enumerate(spans):
            for index, (start, count) in enumerate(sequences):
                lengths[row, index], offsets[row, index] = count, start
                ids[row, start : start + count], positions[row, start : start + count] = index + 1, range(count)
        return lengths[:, :4], offsets, ids, positions

    def arbitrary_mask(self):
        mask = draw("mask", 2, 1, *self.lengths) > 0.5
        mask[:, :, :128, 128:] = False
        mask[0, 0, 5] = mask[:, :, 32:, :32] = True
        return mask

    def seen(self):
        behind, ahead = (np.inf if reach < 0 else reach for reach in self.window or (-1, -1))
        causal = "causal" in self.mask
        seen = visibility(*self.sides(), self.lengths, behind, 0 if causal else ahead, "right" in self.mask)
        return seen & ~self.arbitrary_mask() if self.hidden else seen

    def arrays(self, dtype):
        """The queries, keys and values, then the bias and the sinks if there are any."""
        (queries, keys), (heads, groups), (qk, v) = self.lengths, self.heads, self.dims
        shapes = {"q": (2, queries, heads, qk), "k": (2, keys, groups, qk), "v": (2, keys, groups, v)}
        shapes |= {"bias": (*self.bias[1:], queries, keys)} if self.bias else {}
        shapes |= {"sinks": (1, heads, 1, 1)} if self.softmax == "learnable" else {}
        return [draw(name, *shape, dtype=dtype) for name, shape in shapes.items()]

    def poisoned(self, arrays):
        """With NaN in the padding."""
        ids = [self._side(spans, length)[2][..., None, None] for spans, length in zip(self.sides(), self.lengths)]
        heads = [np.where(i > 0, x, np.nan).astype(x.dtype) for i, x in zip((ids[0], ids[1], ids[1]), arrays)]
        return heads + arrays[3:]

    def ours(self, q, k, v, *terms, descriptor=None, seed=None, dropout=0.0, **options):
        layout, kind = "thd_thd_thd" if self.packed else "bshd_bshd_bshd", self.bias[0] if self.bias else "no_bias"
        options |= {"softmax_offset": terms[-1]} if self.softmax == "learnable" else {}
        settings = kind, self.mask, layout, self.softmax, self.dims[0] ** -0.5, dropout, True, 4, self.window
        descriptor = self.descriptor() if descriptor is None else descriptor
        bias = terms[0] if self.bias else None
        bias = bias - 1e10 * self.arbitrary_mask() if self.hidden == "bias" else bias
        return fused_attn((q, k, v), bias, descriptor, seed, *settings, **options)

    def definition(self, q, k, v, *terms):
        scale = self.dims[0] ** -0.5
        bias = terms[0] * (scale if self.bias[0] == "pre_scale_bias" else 1) if self.bias else 0
        sinks = {"vanilla": None, "off_by_one": torch.zeros(())}.get(self.softmax, terms and terms[-1])
        return attention(q, k, v, self.seen(), scale, bias, sinks)


CASES = {
    "causal": Case(lengths=(150, 150)),
    "full-cross": Case("no_mask", lengths=(24, 56), heads=(2, 2)),
    "window": Case(window=(7, 0), softmax="off_by_one"),
    "two-sided-window": Case("no_mask", lengths=(24, 48), window=(5, 3), cudnn=False),
    "bottom-right": Case("causal_bottom_right", lengths=(48, 16), cudnn=False),
    "padded": Case("padding_causal", PADDED, softmax="learnable"),
    "padded-cross": Case("padding", PADDED, OTHER_PADDED),
    "padded-window-cross": Case("padding_causal", PADDED, OTHER_PADDED, window=(4, 0)),
    "padded-bottom-right": Case("padding_causal_bottom_right", PADDED, OTHER_PADDED, cudnn=False),
    "packed": Case("padding_causal", PACKED),
    "packed-ids-window": Case("padding_causal", PACKED, by_ids=True, window=(6, 0)),
    "packed-cross": Case("padding_causal", PACKED, OTHER_PACKED),
    "packed-bottom-right": Case("padding_causal_bottom_right", PACKED, OTHER_PACKED, True, cudnn=False),
    "bias": Case(bias=("post_scale_bias", 1, 4), cudnn=False),
    "pre-scale-bias": Case("no_mask", bias=("pre_scale_bias", 2, 1), cudnn=False),
    "mask": Case(hidden="mask", cudnn=False),
    "mask-as-bias": Case(bias=("post_scale_bias", 2, 4), hidden="bias", cudnn=False),
    "d256": Case(dims=(256, 256)),
    "d256-packed": Case("padding_causal", PACKED, dims=(256, 256)),
    "mla": Case(dims=(192, 128)),
    "mla-packed": Case("padding_causal", PACKED, dims=(192, 128), cudnn=False),
    "odd-heads": Case("padding_causal", PADDED, dims=(20, 12), bias=("post_scale_bias", 1, 1), cudnn=False),
    "long": Case("padding_causal", LONG, by_ids=True, lengths=(720, 720), dims=(128, 128), window=(150, 0)),
    "long-d64": Case("causal_bottom_right", lengths=(300, 700), dims=(64, 64), cudnn=False),
    "long-d256": Case("padding_causal", LONG, lengths=(720, 720), dims=(256, 256)),
    "long-bias": Case(lengths=(300, 300), dims=(128, 128), bias=("post_scale_bias", 1, 4), cudnn=False),
    "long-mask": Case("no_mask", lengths=(200, 330), hidden="mask", cudnn=False),
}
QUICK = ("causal", "padded", "packed-cross")


def check(case, dtype, backends, function=None):
    arrays = case.arrays(dtype)
    with ottava.explain() as report:
        got = jax.jit(with_grads(function or case.ours))(*case.poisoned(arrays))
    assert report.backends("attention") == report.backends("attention_grad") == backends
    got, want = list(got), list(torch_grads(case.definition, *arrays))
    if case.softmax == "learnable":  # a sum that mostly cancels
        assert error(got.pop(), want.pop()) < 4 * LIMITS[dtype]
    assert error(got, want) < LIMITS[dtype]


@pytest.mark.parametrize(
    "name", [n if n in (*QUICK, "two-sided-window", "mask-as-bias", "mask") else slow(n) for n, case in CASES.items()]
)
def test_reference(name):
    check(CASES[name], jnp.float32, {"reference"})


@pytest.mark.parametrize(
    "name", [n if n in (*QUICK, "window", "d256-packed") else slow(n) for n, case in CASES.items() if case.cudnn]
)
def test_cudnn(as_h100, name):
    check(CASES[name], jnp.bfloat16, {"cudnn"})


@pytest.mark.parametrize("name", [n if n in ("bias", "packed-bottom-right") else slow(n) for n in CASES])
def test_pallas(as_h100, monkeypatch, name):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    check(CASES[name], jnp.bfloat16, {"pallas"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "bias"])
def test_float16(as_h100, name):
    check(CASES[name], jnp.float16, {"cudnn" if CASES[name].cudnn else "pallas"})


@pytest.mark.slow
def test_pallas_drops_what_the_reference_drops(as_h100):
    case = CASES["packed"]
    step = functools.partial(case.ours, seed=np.uint32([0, 3]), dropout=0.3, return_max_logit=True)
    results = []
    for backend in ("pallas", "reference"):
        with ottava.force(attention=backend, attention_grad=backend):
            run = jax.jit(lambda *x: (step(*x)[1], with_grads(lambda *x: step(*x)[0])(*x)))
            results.append(run(*case.arrays(jnp.bfloat16)))
    assert error(*results) < LIMITS[jnp.bfloat16]


def test_pallas_skips_the_tiles_out_of_reach():
    """Two segments, which share their second tile, under a window of one tile."""
    tokens = Tokens(np.repeat([1, 2, 0], [6, 14, 4])[None], np.r_[:6, :14, :4][None])
    meetings = jax.jit(
        lambda band: pallas._meetings(Call(None, None, None, tokens, tokens), band, 4, 4), static_argnums=0
    )
    tiles = lambda table: [np.flatnonzero(row).tolist() for row in table[0]]
    assert tiles(meetings(Band(4, 0))[0]) == [[0], [0, 1], [1, 2], [2, 3], [3, 4], []]
    assert tiles(meetings(Band(7, 0))[1]) == [[], [], [], [2], [3], []]


def test_pallas_masks_each_tile_that_hides_a_pair():
    """Any order of tokens: what `_meetings` says of a tile must hold for each of its pairs."""
    rng, band = np.random.default_rng(0), Band(9, 2)
    segment = np.sort(rng.integers(0, 3, (200, 24)))
    position = np.arange(24) + rng.integers(-2, 3, segment.shape)
    tokens = Tokens(segment, position)
    met, clear = jax.jit(lambda: pallas._meetings(Call(None, None, None, tokens, tokens), band, 4, 2))()
    lead = position[:, None] - position[..., None]
    seen = (segment[:, None] == segment[..., None]) & (segment[:, None] > 0) & (lead >= -9) & (lead <= 2)
    seen = seen.reshape(200, 6, 4, 12, 2)
    assert np.array_equal(clear, seen.all((2, 4))) and clear.any() and not (seen.any((2, 4)) & ~met).any()


def test_a_padding_mask_aligns_like_its_lengths():
    case = CASES["padded-bottom-right"]
    mask = ~visibility(*case.sides(), case.lengths)
    check(case, jnp.float32, {"reference"}, functools.partial(case.ours, descriptor=mask))


def test_cudnn_declines_what_it_cannot_do(as_h100):
    for name, case in CASES.items():
        with ottava.explain() as report:
            jax.eval_shape(case.ours, *case.arrays(jnp.bfloat16))
        assert report.backends("attention") == {"cudnn" if case.cudnn else "pallas"}, name


@pytest.mark.parametrize(("name", "backend"), [("packed", "cudnn"), slow("bias", "pallas")])
def test_kernels_under_vmap(as_h100, name, backend):
    case = CASES[name]
    mapped = lambda q, *rest: jax.vmap(lambda q: case.ours(q, *rest))(jnp.stack((q * 0, q)))[1]
    check(case, jnp.bfloat16, {backend}, mapped)


@pytest.mark.parametrize("capability", [80, 100])
def test_pallas_says_why_it_declines(monkeypatch, capability):
    monkeypatch.setattr(device, "hardware", lambda: Hardware("cuda", capability))
    with pytest.raises(BackendError, match="needs an NVIDIA GPU of SM90"), ottava.force(attention="pallas"):
        jax.eval_shape(CASES["bias"].ours, *CASES["bias"].arrays(jnp.bfloat16))


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (Case("padding_causal", PACKED, dims=(256, 256), window=(6, 0)), 4),
        slow(CASES["mla-packed"], 4),
        slow(CASES["long-bias"], 4),
        slow(CASES["mask"], 3),
    ],
)
def test_it_lowers_to_mosaic_kernels(as_h100, case, launches):
    """Dropout rules cuDNN out."""
    options = {"seed": np.uint32([0, 3]), "dropout": 0.1, "return_max_logit": True}
    function = with_grads(lambda *arrays: case.ours(*arrays, **options)[0])
    text = lowered_for_cuda(function, *case.arrays(jnp.bfloat16))
    assert text.count("@mosaic_gpu") == launches and "dot_general" not in text


@pytest.mark.parametrize("window", [None, (6, 0)])
def test_it_lowers_to_cudnn_calls(as_h100, window):
    case = CASES["d256-packed"]._replace(window=window)
    traced = jax.jit(with_grads(case.ours)).trace(*case.arrays(jnp.bfloat16))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax(") == text.count("@__cudnn$fmhaSoftmaxBackward(") == 1
    assert "dot_general" not in text


@pytest.mark.parametrize(
    ("capability", "cudnn", "layout", "available"),
    [
        (90, (9, 4, 0), QKVLayout.BS3HD, False),
        (90, (9, 5, 0), QKVLayout.T3HD, True),
        (100, (9, 22, 0), QKVLayout.BS3HD, False),
        (100, (9, 23, 0), QKVLayout.BS3HD, True),
        (100, (9, 24, 0), QKVLayout.T3HD, False),
        (100, (9, 25, 0), QKVLayout.T3HD, True),
        (120, (9, 25, 0), QKVLayout.BS3HD, False),
    ],
)
def test_head_size_256_follows_the_cudnn_table(monkeypatch, capability, cudnn, layout, available):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    monkeypatch.setattr(device, "hardware", lambda: Hardware("cuda", capability, cudnn=cudnn))
    kinds = layout, AttnBiasType.NO_BIAS, AttnMaskType.PADDING_CAUSAL_MASK, AttnSoftmaxType.VANILLA_SOFTMAX
    sizes = 4, 4, 512, 512, 256, 256
    assert is_fused_attn_kernel_available(True, 2, jnp.bfloat16, jnp.bfloat16, *kinds, 0.0, *sizes) is available


def test_packed_arrays_max_logit_and_the_torch_side():
    qkv = draw("qkv", 2, 20, 3, 4, 8)
    settings = "no_bias", "causal", "bs3hd", "vanilla", 8**-0.5, 0.0, True
    out, largest = jax.jit(lambda x: fused_attn((x,), None, None, None, *settings, return_max_logit=True))(qkv)
    module = te.DotProductAttention(4, 8, qkv_format="bshd", return_max_logit=True)
    assert error((out.reshape(2, 20, 32), largest), tuple(module(*to_torch(qkv).unbind(2)))) < 1e-6


def test_dropout_keeps_its_share_and_its_gradient():
    """With one-hot values the output shows which probabilities were kept."""
    case, key = Case("no_mask", heads=(2, 2), dims=(16, 48)), jax.random.PRNGKey(1)
    (q, k, v), step = (
        case.arrays(jnp.float32),
        jax.jit(with_grads(functools.partial(case.ours, seed=key, dropout=0.25))),
    )
    kept = np.asarray(step(q, k, np.broadcast_to(np.eye(48, dtype="f")[:, None], v.shape))[0]) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.015)

    def definition(q, k, v):
        p = (torch.einsum("bqhd,bkhd->bqhk", q, k) / 4).softmax(3) * torch.from_numpy(kept) / 0.75
        return torch.einsum("bqhk,bkhd->bqhd", p, v)

    assert error(step(q, k, v), torch_grads(definition, q, k, v)) < 2e-6


def test_memory_is_linear_in_length():
    def workspace(length):
        arrays = [jax.ShapeDtypeStruct((2, length, 2, 16), jnp.float32)] * 3
        return jax.jit(with_grads(Case().ours)).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    assert workspace(8192) < 4.5 * workspace(2048)


@pytest.mark.parametrize(
    ("ids", "positions", "message"),
    [
        ([1, 1, 5, 5], [0, 1, 0, 1], "max_segments_per_seq=4, but segment_ids go up to 5"),
        slow([2, 2, 1, 1], [0, 1, 0, 1], "out of order"),
        slow([1, 1, 0, 1], [0, 1, 0, 2], "out of order"),
        slow([1, 1, 1, 1], [0, 1, 0, 1], "out of order"),
    ],
)
def test_segments_that_cudnn_would_misread_are_never_silent(ids, positions, message):
    case = Case("padding_causal", PACKED, lengths=(4, 4))
    descriptor = SequenceDescriptor.from_segment_ids_and_pos(np.array([ids] * 2), np.array([positions] * 2))
    with pytest.raises(ValueError, match=message):
        geometry.poison(
            *[Tokens(np.array([ids]), np.array([positions]))] * 2, Geometry(segments=4, pattern=Band(ahead=0))
        )
    assert np.isnan(jax.jit(case.ours)(*case.arrays(jnp.float32), descriptor=descriptor)).all()


def spread(case, ranks, strategy, balanced, stripe_size=None, **options):
    """The case under context parallelism, with the tokens in their own order outside."""
    order = ReorderStrategy.Striped if case.packed else ReorderStrategy.DualChunkSwap
    there, back = (
        (lambda x, move=move: move(x, order, ranks, 1, stripe_size) if balanced else x)
        for move in (reorder_causal_load_balancing, inverse_reorder_causal_load_balancing)
    )
    options |= {"context_parallel_strategy": strategy, "context_parallel_causal_load_balanced": balanced}
    options = {"context_parallel_axis": "cp", "stripe_size": stripe_size} | options
    return lambda *x: back(case.ours(*map(there, x[:3]), *x[3:], **{"descriptor": case.descriptor(there)} | options))


RING, GATHER = CPStrategy.RING, CPStrategy.ALL_GATHER


@pytest.mark.parametrize(
    ("name", "strategy", "balanced", "stripe_size"),
    [
        ("padded", RING, True, None),
        ("packed-ids-window", GATHER, True, 3),
        slow("padded", GATHER, False, None),
        slow("window", RING, True, None),
        slow("bottom-right", GATHER, True, None),
        slow("full-cross", RING, True, None),
        slow("packed-cross", RING, True, None),
        slow("d256-packed", RING, False, None),
        slow("bias", RING, True, None),
        slow("pre-scale-bias", GATHER, False, None),
        slow("mask", GATHER, True, None),
        slow("mask-as-bias", RING, True, None),
    ],
)
def test_context_parallelism(mesh_of, name, strategy, balanced, stripe_size):
    with jax.set_mesh(mesh_of(cp=4)):
        check(CASES[name], jnp.float32, {"reference"}, spread(CASES[name], 4, strategy, balanced, stripe_size))


def test_the_cp_resource_is_the_default_axis_and_key_heads_may_be_fewer_than_tensor_ranks(mesh_of):
    case = Case(heads=(4, 1), lengths=(16, 16))
    with jax.set_mesh(mesh_of(tp=2, cp=2)), global_shard_guard(MeshResource(tp_resource="tp", cp_resource="cp")):
        check(case, jnp.float32, {"reference"}, spread(case, 2, RING, True, context_parallel_axis=""))
        odd = Case(lengths=(5, 5))  # in its own order, so it needs no split
        assert jax.eval_shape(odd.ours, *odd.arrays(jnp.float32)).shape == (2, 5, 4, 16)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(6, 3), (3, 1)], ids=str)
def test_context_parallelism_with_heads_that_tensor_ranks_do_not_divide(mesh_of, heads):
    case = Case(heads=heads, bias=("post_scale_bias", 1, heads[0]))
    with jax.set_mesh(mesh_of(tp=2, cp=2)), global_shard_guard(MeshResource(tp_resource="tp")):
        check(case, jnp.float32, {"reference"}, spread(case, 2, "AllGather", True))


@pytest.mark.parametrize(("spans", "dealt"), [(PADDED, False), slow(PADDED, True), slow([[(3, 30)], [(0, 48)]], True)])
def test_unpacked_ids_need_not_be_dealt(mesh_of, spans, dealt):
    case = Case("padding_causal", spans, by_ids=True)
    with jax.set_mesh(mesh_of(cp=2)):
        options = {} if dealt else {"descriptor": case.descriptor()}
        check(case, jnp.float32, {"reference"}, spread(case, 2, GATHER, True, **options))


def test_a_mesh_may_be_entered_with_with(mesh_of, as_h100):
    with mesh_of(data=2), global_shard_guard(MeshResource("data")):
        check(CASES["padded"], jnp.bfloat16, {"cudnn"})


@pytest.fixture
def four_ranks(request, monkeypatch):
    """Host devices. On a GPU the ranks are instead the lanes of a `vmap`, so that the real kernels run each step."""
    if jax.default_backend() == "cpu":
        with jax.set_mesh(request.getfixturevalue("mesh_of")(cp=4)):
            yield
        return

    def on_each_rank(spread, function, out_specs, *arguments):
        parts = jax.tree.map(lambda x: x.reshape(len(x), 4, -1, *x.shape[2:]), arguments)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), jax.vmap(function, 1, 1, "cp")(*parts))

    monkeypatch.setattr(sharding, "checked_mesh", lambda **axes: jax.sharding.AbstractMesh((4,), ("cp",)))
    monkeypatch.setattr(parallel, "_on_each_rank", on_each_rank)
    yield


@pytest.mark.parametrize(
    ("name", "strategy", "balanced", "backend"),
    [
        slow("d256", RING, True, "cudnn"),
        ("d256-packed", RING, True, "cudnn"),
        slow("d256", GATHER, False, "cudnn"),
        slow("padded", RING, True, "cudnn"),
        slow("padded-cross", RING, True, "cudnn"),
        slow("packed", GATHER, True, "cudnn"),
        slow("packed", RING, False, "cudnn"),
        pytest.param("long-d256", GATHER, True, "cudnn", marks=pytest.mark.gpu),  # too large for the model of cuDNN
        slow("window", RING, True, "pallas"),
        slow("long", RING, True, "pallas"),
        slow("bottom-right", GATHER, True, "pallas"),
        slow("bias", GATHER, True, "pallas"),
    ],
)
def test_context_parallelism_on_kernels(four_ranks, as_h100, name, strategy, balanced, backend):
    check(CASES[name], jnp.bfloat16, {backend}, spread(CASES[name], 4, strategy, balanced))


@pytest.mark.slow
@pytest.mark.parametrize("role", ["tp_resource", "dp_resource"])
def test_context_parallelism_with_another_axis_and_dropout(mesh_of, role):
    case, options = CASES["bias"], {"dropout": 0.2, "seed": np.uint32([0, 3])}
    with jax.set_mesh(mesh_of(other=2, cp=2)), global_shard_guard(MeshResource(cp_resource="cp", **{role: "other"})):
        got = jax.jit(with_grads(spread(case, 2, RING, True, **options)))(*case.arrays(jnp.float32))
    assert error(got, jax.jit(with_grads(functools.partial(case.ours, **options)))(*case.arrays(jnp.float32))) < 2e-6


@pytest.mark.parametrize("name", ["packed", slow("bias"), slow("mask")])
def test_kernels_on_a_mesh(mesh_of, as_h100, name):
    with jax.set_mesh(mesh_of(data=2, model=2)), global_shard_guard(MeshResource("data", "model")):
        check(CASES[name], jnp.bfloat16, {"cudnn" if CASES[name].cudnn else "pallas"})


def test_cudnn_leaves_lengths_alone_on_a_mesh_that_it_does_not_know(mesh_of, as_h100):
    by_rows = jax.NamedSharding(mesh_of(data=2), jax.P("data"))
    for name, backend in (("causal", "cudnn"), ("packed", "reference"), ("mask", "reference")):
        with ottava.explain() as report:
            jax.jit(CASES[name].ours).trace(*jax.device_put(CASES[name].arrays(jnp.bfloat16), by_rows))
        assert report.backends("attention") == {backend}


def test_the_two_orders():
    dealt = lambda *settings: reorder_causal_load_balancing(np.arange(8), *settings).tolist()
    assert dealt(ReorderStrategy.DualChunkSwap, 2, 0) == [0, 1, 6, 7, 2, 3, 4, 5]
    assert dealt(ReorderStrategy.Striped, 2, 0) == [0, 2, 4, 6, 1, 3, 5, 7]
    assert dealt(ReorderStrategy.Striped, 2, -1, 2) == [0, 1, 4, 5, 2, 3, 6, 7]


def test_the_enums_answer_questions():
    kind = canonicalize_attn_mask_type("bottom_right_causal_padding")
    assert kind is AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    assert kind.is_causal() and kind.is_padding() and kind.is_bottom_right()
    assert not (AttnMaskType.NO_MASK.is_bottom_right() or AttnMaskType.CAUSAL_MASK.is_padding())
    assert AttnSoftmaxType.from_str("off-by-one") is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX
    for layout in QKVLayout:
        forms = layout.to_qkvpacked(), layout.to_kvpacked(), layout.to_separate()
        assert [(f.is_qkvpacked(), f.is_kvpacked(), f.is_separate()) for f in forms] == list(map(tuple, np.eye(3)))
        assert {f.get_qkv_format() for f in forms} == {QKVFormat.THD if "T" in layout.name else QKVFormat.BSHD}


def test_window_masks_and_run_lengths():
    @jax.jit
    def helpers():
        queries, keys = jnp.arange(3)[None], jnp.arange(5)[None]
        ids = {"segment_ids_q": jnp.ones_like(queries), "segment_ids_kv": jnp.ones_like(keys)}
        masks = make_swa_mask(queries, keys, (1, 2)), make_swa_mask(queries, keys, (1, 0), **ids)
        return *masks, run_length_fill(jnp.array([[1, 1, 2, 0, 0, 1, 1, 1]]))

    window, at_the_end, lengths = helpers()
    assert np.array_equal(window, visibility([[(0, 3)]], [[(0, 5)]], (3, 5), 1, 2))
    assert np.array_equal(at_the_end, visibility([[(0, 3)]], [[(0, 5)]], (3, 5), 1, bottom_right=True))
    assert lengths.tolist() == [[2, 2, 1, 0, 0, 3, 3, 3]]


@pytest.mark.parametrize("kind", ["vanilla", "learnable"])
def test_the_softmax_module(kind):
    x, bias, offset, mask = (
        draw("x", 2, 3, 5, 5),
        draw("bias", 1, 3, 5, 5),
        draw("offset", 1, 3, 1, 1),
        draw("mask", 2, 1, 5, 5) > 0,
    )
    mask[0, 0, 2] = True
    module, learns = Softmax(0.5, SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED, kind), kind == "learnable"

    def definition(x, bias, *offset):
        weights = ((x + bias) / 2).exp() * torch.from_numpy(~mask & np.tri(5, dtype=bool))
        total = weights.sum(3, keepdim=True) + sum(each.exp() for each in offset)
        return weights / torch.where(total == 0, 1, total)

    arrays = x, bias, *[offset] * learns
    got = jax.jit(with_grads(lambda x, *rest: module.apply({}, x, mask, *rest)))(*arrays)
    assert error(got, torch_grads(definition, *arrays)) < 2e-6
