"""One suite for every backend, each forced in turn: chosen edge cases, then seeded random mixes of its features."""

import random
from unittest import mock

import pytest
import torch
from support.attention import BF16, Case, check, conforms, draw, ours
from support.hardware import ON_GPU, slow_without_gpu

import ottava
from ottava.kernels.runtime.device import hardware_of

PACKED = {"layout": "thd", "mask": "padding_causal"}
WIDE = {"dims": (256, 256)}

PLAIN = [
    Case(),
    Case((129,), layout="sbhd", mask="no_mask", dims=(128, 128), fused=True),
    Case((200, 200), **WIDE, fused=True),
    Case((40,), (150,), dims=(192, 128), heads=(2, 2)),
]
BANDED = [
    Case((300,), window=(70, 0), **WIDE, fused=True),
    Case((33, 33), (170, 170), mask="causal_bottom_right", dims=(128, 128)),
    Case((5, 130, 64), **PACKED, **WIDE, fused=True),
    Case((150, 0, 21), **PACKED, **WIDE, window=(40, 0), gap=3),
    Case((5,), **PACKED, gap=11, dims=(128, 128)),
    Case((40, 90), **PACKED, dims=(192, 128)),
]
RAGGED = [
    Case((150,), (30,), mask="causal_bottom_right", dims=(128, 128)),
    Case((17, 140, 3), (90, 0, 200), layout="thd", mask="padding", window=(9, 20), **WIDE, gap=1),
    Case((131, 19), layout="sbhd", mask="padding_causal", gap=2, max_logit=True, softmax="learnable"),
    Case((1, 1), (600, 600), mask="causal_bottom_right", heads=(6, 2), max_logit=True),
    Case((140, 77), **PACKED, dims=(128, 128), gap=5, fp8=True),
    Case((160,), **WIDE, window=(50, 0), fp8=True, recompute=True),
    Case((300, 77), **PACKED, dims=(64, 64), window=(200, 0), fp8=True),
]
SCORED = [
    Case(mask="arbitrary", bias_dims="bq", dims=(24, 40), heads=(3, 1)),
    Case((40,), dims=(512, 512), heads=(2, 1)),
    Case((37,), dims=(5, 3), dtype=torch.float32, bias="pre_scale_bias", softcap=1.5),
    Case((50, 9), **PACKED, bias="post_scale_bias", bias_dims="hqk", dropout=0.25, softcap=4.0, softmax="off-by-one"),
    Case((3, 2), (700, 520), mask="padding", bias="alibi", heads=(6, 3), dropout=0.1),
]
ALL_THREE = {"softcap": 3.0, "bias": "alibi", "dropout": 0.2}
# Hopper's kernels have other loops for each width, and again in FP8. The windows start tiles at odd keys.
BY_HEAD = [
    case._replace(dims=(dim, dim))
    for dim in (64, 128, 256)
    for case in (
        Case((270, 270), dropout=0.6),
        Case((270,), layout="sbhd", softcap=2.0, max_logit=True, dtype=torch.float16),
        Case((150,), (290,), mask="no_mask", bias="alibi", heads=(6, 2)),
        Case((300, 0, 77), (330, 9, 50), "thd", "padding_causal_bottom_right", window=(141, 0), gap=3, **ALL_THREE),
        Case((300, 77), **PACKED, window=(141, 0), fp8=True, **ALL_THREE),
    )
]
# Queries that see one tile of keys, several, and none; windows whose first tile differs from query to query.
ORDERED = [
    case._replace(deterministic=True)
    for case in (
        Case((700, 700), dims=(128, 128)),
        Case((300,), (900,), mask="no_mask"),
        Case((900, 0, 333), (600, 9, 700), "thd", "padding_causal_bottom_right", window=(300, 0), gap=3),
        Case((600, 140), (500, 0), "thd", "padding", dims=(128, 128), window=(150, 200), dropout=0.2, fp8=True),
    )
]
# Tiles of 192 channels have three parts.
IN_PARTS = [
    Case((300, 300), dims=(192, 192)),
    Case((270, 77), **PACKED, dims=(192, 128), window=(141, 0), gap=3, **ALL_THREE),
    Case((270,), dims=(192, 128), fp8=True, dtype=torch.float16),
    Case((200,), dims=(144, 176), mask="no_mask", fp8=True),
    Case((200,), dims=(136, 64), layout="sbhd"),
]
# One case for each loop of Hopper's kernels, which is all that `make test` has time for without a GPU.
QUICK_IN_THE_MODEL = [*PLAIN[:2], BANDED[3], BANDED[5], *RAGGED[4:], BY_HEAD[3], ORDERED[1]]
CHOSEN = {
    "cudnn": PLAIN,
    "cudnn-frontend": PLAIN + BANDED[:4] + BANDED[5:],
    "hopper": PLAIN + BANDED + RAGGED + BY_HEAD + ORDERED + IN_PARTS,
    "triton": PLAIN + BANDED + RAGGED + SCORED + BY_HEAD[:5],
    "reference": PLAIN + BANDED + RAGGED + SCORED + BY_HEAD[:5],
}
# How many random cases each backend gets on a GPU, and without one.
DRAWS = {"cudnn": (8, 0), "cudnn-frontend": (10, 0), "hopper": (32, 32), "triton": (16, 8), "reference": (40, 60)}


def random_case(backend, seed):
    """A mix of the features that `backend` has."""
    rng, level = random.Random(f"{backend} {seed}"), min(list(CHOSEN).index(backend), 3)
    some = lambda needs, *choices: rng.choice(choices) if level >= needs else choices[0]
    layout = rng.choice(["bshd", "sbhd", "thd"][: 2 + (level > 0)])
    padded = layout == "thd" or some(2, False, True)
    masks = ["padding", "padding_causal", "padding_causal_bottom_right"]
    mask = rng.choice(
        masks if padded else ["no_mask", "causal", "causal_bottom_right", "arbitrary"][: [2, 3, 3, 4][level]]
    )
    count, longest = rng.randint(1, 3), 700 if ON_GPU or backend == "hopper" else 100

    def lengths():
        drawn = [rng.randint(17, longest) for _ in range(count)]
        return (drawn[0], *(rng.choice([n, n, n % 3]) for n in drawn[1:])) if padded else (drawn[0],) * count

    reach = rng.randint(0, longest // 2), 0 if "causal" in mask else rng.randint(1, 50)
    sizes = [(64, 64), (128, 128), (256, 256), (80, 80), (192, 128), (32, 96), (20, 7)][: [5, 5, 6, 7][level]]
    tensor_biases = ["pre_scale_bias", "post_scale_bias"] if level > 2 else []
    return Case(
        lengths(), some(2, None, lengths()), layout, mask, rng.choice([(2, 2), (4, 2), (3, 1)]), rng.choice(sizes),
        dtype=rng.choice([BF16, BF16, torch.float16, torch.float32][: 3 + (level > 2)]),
        window=some(1, None, reach),
        bottom_right=rng.choice([None, False]),
        gap=rng.choice([0, 3]) * padded,
        fused=rng.random() < 0.5,
        bias=some(2, "no_bias", "no_bias", *tensor_biases, "alibi"),
        bias_dims=rng.choice(["bhqk", "hqk", "bqk", "qk", "bk"]),
        softcap=some(2, 0.0, 0.0, 3.0),
        softmax=rng.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
        dropout=some(2, 0.0, 0.0, 0.2),
        max_logit=some(2, False, True),
        recompute=rng.random() < 0.2,
        fp8=some(2, False, False, False, True),
        deterministic=backend == "hopper" and rng.random() < 0.4,
    )  # fmt: skip


def suite():
    for backend, chosen in CHOSEN.items():
        marks = [pytest.mark.gpu] if backend.startswith("cudnn") else []
        for case in chosen + [random_case(backend, seed) for seed in range(DRAWS[backend][not ON_GPU])]:
            large = (max(case.dims) > 128 and sum(case.queries) > 100) or case in BY_HEAD
            slow = backend == "triton" and large  # in the interpreter
            slow |= backend == "hopper" and not ON_GPU and case not in QUICK_IN_THE_MODEL
            yield pytest.param(backend, case, marks=marks + [pytest.mark.slow] * slow, id=f"{backend}:{case}")


@pytest.mark.parametrize(("backend", "case"), list(suite()))
def test_backend_conforms(backend, case, device, request):
    if backend in ("triton", "hopper"):
        request.getfixturevalue("kernel_device" if backend == "triton" else "hopper_device")
    if backend == "cudnn-frontend":
        pytest.importorskip("cudnn")
    if backend.startswith("cudnn") and hardware_of(device).capability != 90:
        pytest.skip("these cases are those of Hopper")
    conforms(case, device, backend)


@pytest.mark.parametrize("case", [BANDED[3], RAGGED[1], SCORED[3]], ids=str)
def test_reference_is_the_same_in_many_tiles(case, device, monkeypatch):
    monkeypatch.setattr("ottava.pytorch.attention.reference.TILE", 1)
    conforms(case, device, "reference")


@slow_without_gpu
@pytest.mark.parametrize(
    "case",
    [Case((1100,), **WIDE), Case((900, 70, 333), **PACKED, **WIDE, window=(500, 0)), Case((1100,), dims=(192, 128))],
    ids=str,
)
def test_workspace_in_many_rounds(case, hopper_device, monkeypatch):
    from ottava.kernels.attention import hopper_backward

    monkeypatch.setattr(hopper_backward, "rounds_of", lambda *_: hopper_backward.Rounds(192, 192))
    conforms(case, hopper_device, "hopper")


@slow_without_gpu
@pytest.mark.parametrize(
    ("case", "triangle"),
    [
        (Case((520, 520), **WIDE), True),
        (Case((400,), (700,), **WIDE), True),
        (Case((500,), (390,), mask="causal_bottom_right", **WIDE), True),
        (Case((385, 0, 129, 300), **PACKED, dims=(192, 128), window=(300, 0), gap=3), True),
        (Case((400,), (401,), mask="causal_bottom_right", **WIDE), False),
        (Case((300, 100), (100, 300), "thd", "padding_causal_bottom_right", **WIDE), False),
        (Case((400,), mask="no_mask", window=(500, 1), **WIDE), False),
    ],
    ids=str,
)
def test_a_causal_workspace_is_a_triangle(case, triangle, hopper_device, monkeypatch):
    from ottava.kernels.attention import hopper_backward

    made, rounds_of = [], hopper_backward.rounds_of
    monkeypatch.setattr(hopper_backward, "rounds_of", lambda *args: made.append(rounds_of(*args)) or made[-1])
    conforms(case, hopper_device, "hopper")
    assert made[-1].triangle == triangle


def orders_in(case, device):
    """Check a case, and return the orders in which Hopper's backward pass has summed."""
    from ottava.kernels.attention import hopper_backward

    with mock.patch.object(hopper_backward, "_plan", wraps=hopper_backward._plan) as plan:
        conforms(case, device, "hopper")
    return {call.args[1] for call in plan.call_args_list}


@pytest.mark.parametrize(
    ("case", "order"),
    [
        (Case((20,), (1024,), mask="no_mask", heads=(1, 1), dims=(96, 96)), "first"),
        (Case((20,), (1025,), mask="no_mask", heads=(1, 1), dims=(96, 96)), "none"),
        (Case((20,), (1025,), mask="causal_bottom_right", window=(300, 0)), "first"),
        (Case((300, 0, 70), (128, 5, 0), layout="thd", mask="padding_causal_bottom_right", dims=(64, 64)), "first"),
        (Case((20,), deterministic=True), "all"),
        (Case((20,), dims=(128, 128), fp8=True), "all"),
    ],
    ids=str,
)
def test_the_sums_for_few_keys_are_not_cleared(case, order, hopper_device):
    assert orders_in(case, hopper_device) == {order}


@slow_without_gpu
@pytest.mark.parametrize("case", [c for c in PLAIN + BANDED + RAGGED + BY_HEAD if max(c.dims) <= 128], ids=str)
def test_the_sums_for_many_keys_conform(case, hopper_device, monkeypatch):
    monkeypatch.setattr("ottava.kernels.attention.records.Call.sees_many_keys", True)
    assert orders_in(case, hopper_device) == {"none"}


def test_hopper_decodes_the_codes_that_it_cannot_load(hopper_device):
    case = Case((200,), dims=(72, 72), fp8=True)
    tensors = draw(case, hopper_device)
    with ottava.force(attention_grad="hopper"), ottava.explain() as report:
        check(case, tensors, ours(case, tensors))
    assert report.backends("attention_decode") == {"triton"}


@slow_without_gpu
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("forward", "backward"), [("hopper", "triton"), ("triton", "hopper")])
def test_the_passes_agree_on_dropout_across_backends(forward, backward, dim, hopper_device):
    length, heads = (1500, (16, 4)) if ON_GPU else (270, (2, 1))  # several tiles for each multiprocessor
    case = Case((length, length), dims=(dim, dim), heads=heads, dropout=0.1)
    tensors = draw(case, hopper_device)
    with ottava.force(attention=forward, attention_grad=backward):
        check(case, tensors, ours(case, tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"queries": (2500, 2500)}, {"queries": (3000, 100, 1777), **PACKED, "deterministic": True}],
    ids=["dense", "thd"],
)
def test_many_tiles_for_each_multiprocessor(dims, options, device):
    case = Case(dims=dims, heads=(16, 4), **options)
    tensors = draw(case, device)
    with ottava.explain() as report:
        check(case, tensors, ours(case, tensors))
    assert "reference" not in report.backends("attention") | report.backends("attention_grad")
