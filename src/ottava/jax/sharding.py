"""Mesh axes by their role, and the logical axes that the layers are annotated with."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from flax import linen as nn
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from ottava.jax.core import manual

__all__ = [
    "BATCH_AXES",
    "HEAD_AXES",
    "HIDDEN_AXES",
    "HIDDEN_TP_AXES",
    "JOINED_AXES",
    "SEQLEN_AXES",
    "SEQLEN_CP_AXES",
    "SEQLEN_TP_AXES",
    "W_FSDP_AXES",
    "W_JOINED_AXES",
    "W_NO_SHARD_AXES",
    "W_TP_AXES",
    "MeshResource",
    "global_mesh_resource",
    "global_shard_guard",
    "with_sharding_constraint_by_logical_axes",
]

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"

Axes = Sequence[str | None] | None
Rules = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class MeshResource:
    """The mesh axis for each kind of parallelism. `tpsp` is tensor parallelism that also splits the sequence."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    def token_axes(self) -> tuple[str, ...]:
        """The mesh axes that split the tokens of experts."""
        return tuple(dict.fromkeys(filter(None, (self.dp_resource, self.fsdp_resource, self.ep_resource))))

    def rules(self) -> Rules:
        """The mesh axes of each logical axis."""
        tensor = _joined(self.tp_resource, self.tpsp_resource)
        return (
            (BATCH_AXES, _joined(self.dp_resource, self.fsdp_resource)),
            (SEQLEN_TP_AXES, _joined(self.cp_resource, self.tpsp_resource)),
            (SEQLEN_CP_AXES, self.cp_resource),
            (W_FSDP_AXES, self.fsdp_resource),
            *((name, tensor) for name in (HEAD_AXES, HIDDEN_TP_AXES, W_TP_AXES)),
            *((name, None) for name in (SEQLEN_AXES, HIDDEN_AXES, JOINED_AXES, W_NO_SHARD_AXES, W_JOINED_AXES)),
        )


def _joined(*axes: str | None) -> Any:
    names = tuple(dict.fromkeys(filter(None, axes)))
    return names if len(names) > 1 else names[0] if names else None


_resource = jax.make_user_context(MeshResource())  # part of `jit`'s cache key


@contextmanager
def global_shard_guard(resource: MeshResource) -> Iterator[None]:
    if not isinstance(resource, MeshResource):
        raise TypeError(f"mesh_resource={resource!r} must be a MeshResource")
    with _resource(resource):
        yield


def global_mesh_resource() -> MeshResource:
    return _resource.value


def checked_mesh(**axes: str | None) -> AbstractMesh | Mesh:
    """The current mesh, which must have these axes and those of the `MeshResource`."""
    mesh = manual.current_mesh()
    for name, axis in (dataclasses.asdict(global_mesh_resource()) | axes).items():
        if axis is not None and mesh.empty:
            raise ValueError(f"{name}={axis!r} needs a mesh; run this under jax.set_mesh(mesh)")
        if axis is not None and axis not in mesh.axis_names:
            raise ValueError(f"{name}={axis!r} is not an axis of the mesh; choose from {mesh.axis_names}")
        if axis is not None and mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit:
            raise ValueError(f"{name}={axis!r} is an Explicit mesh axis; make the mesh with AxisType.Auto")
    return mesh


def sharding_of(axes: Axes, ndim: int) -> NamedSharding | None:
    """What Flax's rules, and then ours, make of logical axes. None leaves the choice to the compiler."""
    if not axes:
        return None
    if len(axes) != ndim:
        raise ValueError(f"the logical axes {tuple(axes)} are for an array with {ndim} axes; name each one")
    mesh = checked_mesh()
    spec = nn.logical_to_mesh_axes(axes, (*nn.get_logical_axis_rules(), *global_mesh_resource().rules()))
    return NamedSharding(mesh, spec) if spec and any(spec) and not mesh.empty and not mesh.manual_axes else None


def with_sharding_constraint_by_logical_axes(x: Array, logical_axis_names: Axes) -> Array:
    sharding = sharding_of(logical_axis_names, x.ndim)
    return x if sharding is None else lax.with_sharding_constraint(x, sharding)
