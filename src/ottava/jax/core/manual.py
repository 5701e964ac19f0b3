"""What a `custom_vjp` or a kernel must know to run on a mesh, or inside a caller's `shard_map`."""

import math
from typing import Any

import jax
from jax import Array, lax
from jax._src import mesh as meshes


def current_mesh() -> Any:
    """That of `jax.set_mesh` or of a `shard_map`, or else that of `with mesh:`, which has no public reader."""
    mesh, entered = jax.sharding.get_abstract_mesh(), getattr(meshes, "thread_resources", None)
    if not mesh.empty or entered is None or entered.env.physical_mesh.empty:
        return mesh
    return entered.env.physical_mesh


def varying(x: Array) -> frozenset[Any]:
    """The manual mesh axes along which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def varying_alike(arrays: Any) -> Any:
    """The pytree, with each leaf varying along the axes of all. JAX then sums the gradients of replicated ones."""
    axes = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    if not axes:
        return arrays
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), arrays)


def output_like(x: Array, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
    """A kernel's output, which inside a `shard_map` varies as `x` does."""
    return jax.ShapeDtypeStruct(shape or x.shape, dtype or x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def ranks(mesh: Any, axes: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def is_partitioned(x: Array) -> bool:
    """Whether the compiler may split `x` over devices, which it cannot do to a kernel."""
    candidates = current_mesh(), jax.typeof(x).sharding.mesh
    return any(mesh.explicit_axes or ranks(mesh, mesh.auto_axes) > 1 for mesh in candidates)
