"""A mixture of experts as one function, with expert parallelism.

The devices along `ep_resource` gather each other's tokens. Each runs those that chose one of its own experts, and a
reduce-scatter adds the results up on the tokens' own devices. No shape depends on the routing.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from ottava.common.functions import routing_for
from ottava.jax import router, sharding
from ottava.jax.activation import activation
from ottava.jax.core import device, experts, manual
from ottava.jax.core.checks import check_float, check_shape
from ottava.jax.core.linear import Linear
from ottava.jax.dense import check_quantizers
from ottava.jax.permutation import token_combine, token_dispatch
from ottava.jax.quantize import QuantizerSet, noop_quantizer_set
from ottava.jax.sharding import MeshResource

__all__ = ["moe"]


class _Plan(NamedTuple):
    activation: str
    topk: int
    weights_early: bool  # the router's weights multiply the activation, and not the expert's output
    capacity: int | None  # the routes that a device takes; None has room for all
    axis: str | None  # that splits the experts


def moe(
    x: Array,
    gate_kernel: Array,
    wi: Array,
    wo: Array,
    wi_0_bias: Array | None = None,
    wi_1_bias: Array | None = None,
    wo_bias: Array | None = None,
    expert_bias: Array | None = None,
    *,
    num_experts: int,
    num_experts_per_tok: int,
    activation_type: str = "silu",
    score_function: router.ScoreFunction | str = "softmax",
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    aux_loss_coeff: float = 0.0,
    apply_topk_weights_early: bool = False,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    mesh_resource: MeshResource | None = None,
    dtype: Any = jnp.float32,
    recv_capacity_per_rank: int | None = None,
) -> tuple[Array, Array | None, Array]:
    """Route `x[..., hidden]` through gated MLPs. `wi` is `[experts, hidden, 2 * ffn]`, with the gates first, and `wo`
    is `[experts, ffn, hidden]`.

    Returns the output, the balance loss of the whole batch if it has a coefficient, and how many routes each device
    was sent. A device drops those beyond `recv_capacity_per_rank`. `dtype` is that of the router's logits.
    """
    x = check_float("x", x)
    tokens, hidden = x.reshape(-1, x.shape[-1]), x.shape[-1]
    gate_kernel = check_shape("gate_kernel", gate_kernel, (hidden, num_experts))
    linears = _linears(num_experts, hidden, (wi, wo), (wi_0_bias, wi_1_bias, wo_bias), quantizer_sets)
    settings = use_pre_softmax, num_groups, group_topk, scaling_factor
    routing = routing_for(num_experts, num_experts_per_tok, score_function, *settings)

    logits = jnp.matmul(tokens, gate_kernel, preferred_element_type=jnp.float32).astype(dtype)
    weights, chosen = router.route(logits, routing, expert_bias)
    loss = None
    if aux_loss_coeff:
        options: dict[str, Any] = {"score_function": score_function, "compute_aux_scores": True}
        scores, _ = router.fused_topk_with_score_function(logits, routing.topk, **options)
        loss = router.fused_moe_aux_loss(scores, chosen.sum(0), routing.topk, aux_loss_coeff)

    resource = mesh_resource or sharding.global_mesh_resource()
    plan = _Plan(activation_type, routing.topk, apply_topk_weights_early, recv_capacity_per_rank, resource.ep_resource)
    out, received = _on_mesh(plan, resource, tokens, weights, chosen, linears)
    return out.reshape(x.shape), loss, received


def _linears(
    count: int, hidden: int, kernels: tuple[Array, Array], biases: tuple[Any, ...], quantizers: Sequence[QuantizerSet]
) -> tuple[Linear, Linear]:
    """The checked linears of `count` experts. `biases` are those of the gates, the values and the output."""
    if not isinstance(quantizers, Sequence) or len(quantizers) != 2:
        raise ValueError("quantizer_sets must be a pair: one for each of the two linears")
    for each in quantizers:
        check_quantizers(each, count)
    width = check_float("wi", kernels[0]).shape[-1] // 2
    wi, wo = (
        check_shape("wi", kernels[0], (count, hidden, 2 * width)),
        check_shape("wo", kernels[1], (count, width, hidden)),
    )
    gate, value, last = (
        None if bias is None else check_shape(name, bias, (count, size))
        for name, bias, size in zip(("wi_0_bias", "wi_1_bias", "wo_bias"), biases, (width, width, hidden))
    )
    first = None
    if gate is not None or value is not None:
        first = jnp.hstack([jnp.zeros((count, width), wi.dtype) if half is None else half for half in (gate, value)])
    return Linear(wi, first, quantizers[0]), Linear(wo, last, quantizers[1])


def _on_mesh(
    plan: _Plan, resource: MeshResource, x: Array, weights: Array, chosen: Array, linears: tuple[Linear, Linear]
) -> tuple[Array, Array]:
    """`_on_one_device`, with the tokens split over the data and expert axes, and the experts over the latter."""
    local, axes = functools.partial(_on_one_device, plan), resource.token_axes()
    if not axes:
        return local(x, weights, chosen, linears)
    with sharding.global_shard_guard(resource):
        mesh = sharding.checked_mesh()
    if mesh.manual_axes:
        raise ValueError(f"moe makes its own shard_map over {axes}; call it outside of one, or pass MeshResource()")
    for name, count, over in (("tokens", len(x), axes), ("experts", weights.shape[1], plan.axis)):
        if count % (ranks := manual.ranks(mesh, over)):
            raise ValueError(f"{count} {name} cannot be split over {over!r}; make them a multiple of {ranks}")

    def by_expert(path: Any, leaf: Array) -> PartitionSpec:
        name = getattr(path[-1], "name", None)
        return PartitionSpec() if name == "key" else PartitionSpec(*[None] * (name == "amax_history"), plan.axis)

    # The compiler may split the GEMMs over the other axes, but on the CPU its sums of BF16 then abort.
    fragile = device.hardware().kind == "cpu" and any(a.dtype == jnp.bfloat16 for a in jax.tree.leaves((x, linears)))
    by_token, names = PartitionSpec(axes), set(mesh.axis_names if fragile else axes)
    in_specs = by_token, by_token, by_token, jax.tree.map_with_path(by_expert, linears)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=by_token, axis_names=names)
    return jax.jit(mapped)(x, weights, chosen, linears)  # a `shard_map` that leaves axes to the compiler must be jitted


def _on_one_device(
    plan: _Plan, x: Array, weights: Array, chosen: Array, linears: tuple[Linear, Linear]
) -> tuple[Array, Array]:
    """`x[tokens, hidden]`, with `weights` and `chosen` for all experts, and `linears` for this device's."""
    (first, second), expected = linears, len(x) * plan.topk
    if plan.axis is not None:
        x = lax.all_gather(x, plan.axis, tiled=True)
        weights, chosen = (lax.all_to_all(each, plan.axis, 1, 0, tiled=True) for each in (weights, chosen))
    capacity = len(x) * min(plan.topk, len(first.kernel)) if plan.capacity is None else plan.capacity
    early = plan.weights_early and second.bias is None  # the weights must multiply that bias too
    rows, factors, row_id_map, _, sizes = token_dispatch(x, chosen, capacity, weights)

    y = experts.run(rows, first, sizes, min(expected, capacity))
    y = activation(y.reshape(capacity, 2, y.shape[1] // 2), (plan.activation, "linear"))
    if early and factors is not None:
        y = (y * factors[:, None]).astype(y.dtype)
    y = experts.run(y, second, sizes, min(expected, capacity))

    out = token_combine(y.astype(jnp.float32), row_id_map, None if early else weights)
    if plan.axis is not None:
        out = lax.psum_scatter(out, plan.axis, tiled=True)
    return out.astype(x.dtype), chosen.sum(dtype=jnp.int32)[None]
