"""Routers, dispatch, grouped GEMMs and `moe` against FP64, on one device and on four."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.common import RECIPES
from support.for_jax import draw, error, to_torch, torch_grads, with_grads
from support.mosaic_model import lowered_for_cuda

import ottava
from ottava.jax import MeshResource, router
from ottava.jax.dense import dense, grouped_dense
from ottava.jax.moe import moe
from ottava.jax.permutation import sort_chunks_by_index, token_combine, token_dispatch
from ottava.jax.quantize import QuantizerSet
from ottava.jax.sharding import global_shard_guard
from ottava.pytorch import router as torch_router

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute"


def by_expert(sizes):
    """The definition of `grouped_dense`."""

    def definition(x, kernel):
        parts = [rows @ weight for rows, weight in zip(x[: sum(sizes)].split(list(sizes)), kernel)]
        return F.pad(torch.cat(parts), (0, 0, 0, len(x) - sum(sizes)))

    return definition


@pytest.mark.parametrize("devices", [1, 4])
def test_grouped_dense_takes_any_sizes(mesh_of, devices):
    """One program for all: even, skewed, with empty experts, and with NaN after the last."""
    x, kernel, rng = draw("x", 150, 8), draw("kernel", 8, 8, 4), np.random.default_rng(0)
    cases = [[18] * 8, [0] * 7 + [150], [150] + [0] * 7, [0] * 8, [1] * 7 + [100]]
    cases += [rng.multinomial(rng.integers(151), rng.dirichlet([0.4] * 8)).tolist() for _ in range(20)]
    step = jax.jit(lambda sizes, *arrays: with_grads(lambda x, w: grouped_dense(x, w, sizes))(*arrays))
    with jax.set_mesh(mesh_of(data=devices)), global_shard_guard(MeshResource("data")):
        for sizes in cases:
            poisoned = np.where(np.arange(150)[:, None] < sum(sizes), x, np.nan)
            got = step(np.array(sizes), poisoned, kernel)
            assert error(got, torch_grads(by_expert(sizes), x, kernel)) < 1e-6, sizes


@pytest.mark.parametrize("name", [slow("delayed"), "current", slow("rowwise"), slow("nvfp4")])
def test_quantized_experts_on_a_mesh_match_one_device(mesh_of, name):
    """An expert must also match itself alone. Its neighbour is far larger, and the buffer ends in NaN."""
    x, kernel, sizes = draw("x", 64, 16), draw("kernel", 3, 16, 8), np.array([40, 0, 20])
    x[40:60] *= 100
    x[60:] = np.nan
    chosen = RECIPES[name](**{"disable_stochastic_rounding": True} if name == "nvfp4" else {})
    state = QuantizerSet.create(chosen, 3)
    function = with_grads(lambda x, w, state: grouped_dense(x, w, sizes, quantizer_set=state))
    with jax.set_mesh(mesh_of(data=2, model=2)), global_shard_guard(MeshResource("data", "model")):
        got = jax.jit(function)(x, kernel, state)
    assert error(got, jax.jit(function)(x, kernel, state)) < 1e-6
    alone = jax.jit(lambda x, w: dense(x, w, quantizer_set=QuantizerSet.create(chosen)))(x[:40], kernel[0])
    assert error(np.asarray(got[0])[:40], alone) < 1e-6


@pytest.mark.parametrize(("name", "backend"), [("none", "xla"), slow("current", "xla-fp8"), slow("mxfp8", "decoded")])
def test_grouped_dense_in_bfloat16(as_h100, name, backend):
    sizes, state = [3, 0, 200, 40], QuantizerSet.create(RECIPES[name]())
    x, kernel = draw("x", 256, 32, dtype=jnp.bfloat16), draw("kernel", 4, 32, 64, dtype=jnp.bfloat16)
    with ottava.explain() as report:
        got = jax.jit(with_grads(lambda x, w: grouped_dense(x, w, np.array(sizes), quantizer_set=state)))(x, kernel)
    assert report.backends("gemm") == {backend}
    assert error(got, torch_grads(by_expert(sizes), x, kernel)) < (2**-8 if name == "none" else 0.08)


@pytest.mark.parametrize(
    ("rows", "k", "n", "dtype", "devices"),
    [
        (250, 128, 64, jnp.bfloat16, 1),
        slow(640, 64, 512, jnp.float32, 1),
        slow(500, 128, 192, jnp.bfloat16, 4),
        pytest.param(9000, 512, 768, jnp.bfloat16, 1, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_of_experts_take_any_sizes(request, rows, k, n, dtype, devices):
    """`dtype` is the kernel's. NaN follows the last expert, and fills the gradient of one more."""
    x, kernel = draw("x", rows, k, dtype=jnp.bfloat16), draw("kernel", 8, k, n, dtype=jnp.bfloat16).astype(dtype)
    grad, rng = draw("grad", rows, n, dtype=jnp.bfloat16), np.random.default_rng(0)
    cases = [[rows // 8] * 8, [0] * 7 + [rows], [128, 64, 0, 8, 1, 0, 7, 0], [0] * 8, [1] * 7 + [200]]
    cases += [rng.multinomial(rng.integers(rows + 1), rng.dirichlet([0.4] * 8)).tolist() for _ in range(3)]

    @jax.jit
    def step(sizes, x, kernel, grad):
        out, pullback = jax.vjp(lambda x, w: grouped_dense(x, w, sizes), x, kernel)
        return out, *pullback(grad)

    with contextlib.ExitStack() as stack, ottava.explain() as report:
        if devices > 1:
            stack.enter_context(jax.set_mesh(request.getfixturevalue("mesh_of")(data=devices)))
            stack.enter_context(global_shard_guard(MeshResource("data")))
        request.getfixturevalue("as_h100")
        for sizes in cases:
            owner = np.searchsorted(np.cumsum(sizes), np.arange(rows), "right")[:, None]
            dirty = np.where(owner == 8, np.nan, x).astype(x.dtype)
            want = torch_grads(by_expert(sizes), x, kernel)
            assert error(step(np.array(sizes), dirty, kernel, grad), want) < 2**-8, sizes
            dkernel = step(np.array(sizes), dirty, kernel, np.where(owner == 3, np.nan, grad).astype(grad.dtype))[2]
            assert error(np.delete(np.asarray(dkernel), 3, 0), want[2][np.arange(8) != 3]) < 2**-8, sizes
    assert report.backends("grouped_gemm") == {"pallas"}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[[3], [0]], [[5, 0, 130], [129, 1, 9]]], ids=["one expert", "three"])
def test_the_kernels_of_experts_under_vmap(as_h100, sizes):
    """Each lane has its own rows and sizes, and all share the kernel."""
    x = draw("x", 2, max(map(sum, sizes)), 64, dtype=jnp.bfloat16)
    kernel = draw("kernel", len(sizes[0]), 64, 64, dtype=jnp.bfloat16)
    step = with_grads(lambda x, w: jax.vmap(grouped_dense, (0, None, 0))(x, w, np.array(sizes)))
    with ottava.explain() as report:
        got = jax.jit(step)(x, kernel)
    want = torch_grads(lambda x, w: torch.stack([by_expert(own)(rows, w) for own, rows in zip(sizes, x)]), x, kernel)
    assert error(got, want) < 2**-7 and report.backends("grouped_gemm") == {"pallas"}
    assert lowered_for_cuda(step, x, kernel).count("@mosaic_gpu") == 3


@pytest.mark.slow
def test_the_kernels_of_experts_lower_in_the_shard_map_of_moe(mesh_of, as_h100):
    shapes = (4, 64, 128), (128, 4), (4, 128, 128), (4, 64, 128)
    arrays = [draw(str(shape), *shape, dtype=jnp.bfloat16) for shape in shapes]
    with jax.set_mesh(mesh_of(ep=2)), global_shard_guard(MeshResource(ep_resource="ep")):
        assert lowered_for_cuda(with_grads(moe_and_loss), *arrays).count("@mosaic_gpu") == 6


def test_the_kernels_of_experts_say_why_not(mesh_of, as_h100):
    def reasons(features=64, dtype=jnp.bfloat16):
        arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((256, features), (4, features, 64))]
        with ottava.explain() as report:
            jax.eval_shape(lambda x, w: grouped_dense(x, w, np.full(4, 8)), *arrays)
        assert report.backends("grouped_gemm") == {"xla"}
        return str(report)

    assert "multiples of 64" in reasons(features=96)
    assert "16-bit" in reasons(dtype=jnp.float32)
    with jax.set_mesh(mesh_of(data=2, model=2)), global_shard_guard(MeshResource("data", "model")):
        assert "cannot be split" in reasons()


@pytest.mark.parametrize("role", [None, "dp", slow("ep")])
def test_the_cost_of_grouped_dense_follows_the_tokens(mesh_of, role):
    """Even routing needs no turn of a loop, though XLA counts one. No array holds more than the experts' matrices."""
    tokens, experts, width, devices = 8192, 32, 256, 4 if role else 1
    arrays = [jax.ShapeDtypeStruct(shape, "f") for shape in ((tokens, width), (experts, width, width))]

    def step(x, kernel, sizes):
        out, pullback = jax.vjp(lambda x, kernel: grouped_dense(x, kernel, sizes), x, kernel)
        return pullback(out)

    resource = MeshResource(**{f"{role}_resource": "all"} if role else {})
    with jax.set_mesh(mesh_of(all=devices)), global_shard_guard(resource):
        program = jax.jit(step).lower(*arrays, np.full(experts, tokens // experts)).compile()
    assert program.cost_analysis()["flops"] < (1.6 if role else 1.25) * 3 * 2 * tokens * width**2 / devices
    assert max(map(int, re.findall(rf"\[(\d+),{width},{width}\]", program.as_text()))) == experts


@pytest.mark.slow
def test_grouped_dense_has_a_second_derivative():
    sizes, x, kernel = [40, 2, 0], draw("x", 44, 8), draw("kernel", 3, 8, 4)

    def penalty(x, kernel):
        dx, dkernel = jax.grad(lambda x, w: jnp.sin(grouped_dense(x, w, np.array(sizes))).sum(), (0, 1))(x, kernel)
        return dx * dkernel.sum()

    def definition(x, kernel):
        dx, dkernel = torch.autograd.grad(by_expert(sizes)(x, kernel).sin().sum(), (x, kernel), create_graph=True)
        return dx * dkernel.sum()

    assert error(jax.jit(with_grads(penalty))(x, kernel), torch_grads(definition, x, kernel)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"topk": 3, "scaling_factor": 2.0},
        {"topk": 4, "score_function": "sigmoid", "num_groups": 3, "group_topk": 2, "expert_bias": draw("bias", 12)},
        slow({"topk": 2, "use_pre_softmax": True, "num_groups": 4, "group_topk": 1}),
        slow({"topk": 1, "score_function": "sigmoid"}),
        slow({"topk": 2, "score_function": "sqrtsoftplus"}),
    ],
)
def test_the_router_matches_torch(options):
    logits = draw("logits", 9, 12, scale=2)
    theirs = {name: to_torch(x) if name == "expert_bias" else x for name, x in options.items()}
    theirs = {"use_pre_softmax": False, "num_groups": None, "group_topk": None, "scaling_factor": None} | theirs
    theirs = {"score_function": "softmax", "expert_bias": None} | theirs

    @jax.jit
    def ours(logits):
        route = functools.partial(router.fused_topk_with_score_function, **options)
        scores = lambda x: route(x, compute_aux_scores=True)[0]
        loss = lambda x: router.fused_moe_aux_loss(scores(x), np.arange(12), options["topk"], 0.1)
        maps = route(logits)[1], route(logits, routing_map_format="bitmap_u8")[1]
        return with_grads(lambda x: route(x)[0])(logits), with_grads(loss)(logits), maps

    def loss(x):
        scores = torch_router.fused_compute_score_for_moe_aux_loss(x, options["topk"], theirs["score_function"])[1]
        return scores.sum(0) @ torch.arange(12.0) * 12 * 0.1 / (options["topk"] * 9**2)

    weights, balance, (chosen, bits) = ours(logits)
    route = lambda x: torch_router.fused_topk_with_score_function(x, **theirs)[0]
    assert error(weights, torch_grads(route, logits, dtype=torch.float32)) < 2e-6
    assert error(balance, torch_grads(loss, logits, dtype=torch.float32)) < 2e-6
    assert np.array_equal(chosen, np.asarray(weights[0]) > 0)
    assert np.array_equal(bits, np.packbits(chosen, -1, bitorder="little"))


@pytest.mark.parametrize("function", ["sigmoid", "sqrtsoftplus"])
def test_scores_that_underflow_have_finite_gradients(function):
    route = lambda x: router.fused_topk_with_score_function(x, 2, score_function=function)[0]
    results = jax.jit(with_grads(route))(np.float32([[-300, -200, -250], [-50, -51, -60], [300, 0, -300]]))
    assert all(np.isfinite(each).all() for each in results)


def test_chunks_are_sorted():
    x, sizes, order = draw("x", 2, 5, 3), [3, 0, 4, 2], [2, 3, 1, 0]
    ours = lambda x: sort_chunks_by_index(x, np.array(sizes), np.array(order))
    got, rows = jax.jit(lambda x: (with_grads(lambda x: ours(x)[0])(x), ours(x)[1]))(x)
    want = torch_grads(lambda x: torch.cat([x.flatten(0, 1).split([*sizes, 1])[i] for i in (*order, 4)]), x)
    assert error(got, want) == 0 and np.array_equal(np.asarray(got[0])[np.asarray(rows)], x.reshape(10, 3))


def test_dispatch_by_shards_moves_no_token(mesh_of):
    x, probs, routes = draw("x", 4, 3, 6), draw("probs", 4, 3, 5), draw("routes", 4, 3, 5).argsort(2) < 2

    def round_trip(x, probs, routes):
        copies, _, row_id_map, offsets, counts = token_dispatch(x, routes, 24, probs, 2, shards=4)
        return token_combine(jnp.cos(copies), row_id_map, probs, offsets), copies, counts

    arrays = jax.device_put((x, probs, routes), jax.NamedSharding(mesh_of(data=4), jax.P("data")))
    program = jax.jit(round_trip).lower(*arrays).compile()
    out, copies, counts = jax.device_get(program(*arrays))
    assert not re.search(COLLECTIVES, program.as_text())
    assert error(out, (np.cos(x) * (probs * routes).sum(2, keepdims=True)).reshape(12, 6)) < 1e-6
    assert np.array_equal(counts, routes.sum(1) + routes.sum(1) % 2)
    for shard, rows in enumerate(copies.reshape(4, -1, 6)):
        assert np.array_equal(rows[rows.any(1)], x[shard, np.nonzero(routes[shard].T)[1]])


MOE = {"x": (4, 6, 8), "gate": (8, 4), "wi": (4, 8, 12), "wo": (4, 6, 8), "b0": (4, 6), "b1": (4, 6), "bo": (4, 8)}


def moe_definition(x, gate, wi, wo, b0=0, b1=0, bo=0):
    """Each token through every expert, plus the balance loss."""
    logits = x @ gate
    chosen = torch.zeros_like(logits).scatter(-1, logits.topk(2).indices, 1)
    gates, values = torch.einsum("bsh,ehf->bsef", x, wi).chunk(2, -1)
    y = torch.einsum("bsef,efh->bseh", F.silu(gates + b0) * (values + b1), wo) + bo
    loss = 0.5 * 4 / 2 * logits.softmax(-1).mean((0, 1)) @ chosen.mean((0, 1))
    return (y * (logits + chosen.log()).softmax(-1)[..., None]).sum(2) + loss


def moe_and_loss(*arrays, **options):
    out, loss, _ = moe(*arrays, num_experts=4, num_experts_per_tok=2, aux_loss_coeff=0.5, **options)
    return out + loss


@pytest.mark.parametrize(
    ("roles", "count", "early"),
    [(("dp", "ep"), 4, False), slow(("tp", "ep"), 7, True), slow(("dp", "fsdp"), 4, True), slow((), 7, False)],
    ids=str,
)
def test_moe(mesh_of, roles, count, early):
    arrays = [draw(name, *shape, scale=0.5) for name, shape in MOE.items()][:count]
    resource = MeshResource(**{f"{role}_resource": axis for role, axis in zip(roles, "ab")})
    with jax.set_mesh(mesh_of(a=2, b=2)):
        ours = functools.partial(moe_and_loss, mesh_resource=resource, apply_topk_weights_early=early)
        got = jax.jit(with_grads(ours))(*arrays)
    assert error(got, torch_grads(moe_definition, *arrays)) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(("name", "role"), [("delayed", "dp"), ("mxfp8", "dp"), ("none", "tp")])
def test_quantized_moe_on_a_mesh_matches_one_device(mesh_of, name, role):
    dtype = jnp.bfloat16 if name == "none" else jnp.float32
    arrays = [draw(key, *shape, scale=0.5, dtype=dtype) for key, shape in MOE.items()][:4]
    function = with_grads(lambda state, *arrays: moe_and_loss(*arrays, quantizer_sets=state))
    state = [QuantizerSet.create(RECIPES[name](), 4)] * 2
    with (
        jax.set_mesh(mesh_of(a=2, b=2)),
        global_shard_guard(MeshResource(ep_resource="b", **{f"{role}_resource": "a"})),
    ):
        out, state_on_mesh, *grads = jax.jit(function)(state, *arrays)
    want, want_state, *want_grads = jax.jit(function)(state, *arrays)
    limit = 2**-7 if name == "none" else 1e-5
    assert error((out, state_on_mesh), (want, want_state)) < limit
    assert error(grads, want_grads) < (0.05 if name == "mxfp8" else limit)  # its blocks of tokens are each device's


@pytest.mark.slow
def test_moe_reports_the_routes_that_it_drops(mesh_of):
    x, gate, wi, wo = [draw(name, *shape) for name, shape in MOE.items()][:4]
    options = {
        "num_experts": 4,
        "num_experts_per_tok": 1,
        "score_function": "sigmoid",
        "expert_bias": np.float32([9, 0, 0, 0]),
    }
    with jax.set_mesh(mesh_of(ep=2)), global_shard_guard(MeshResource(ep_resource="ep")):
        out, loss, received = jax.jit(functools.partial(moe, **options, recv_capacity_per_rank=20))(x, gate, wi, wo)
    assert loss is None and received.tolist() == [24, 0] and np.count_nonzero(np.any(out, 2)) == 20
