"""The boundary with Explicit meshes, where shardings are part of the arrays' types.

Types cannot follow packing and flattening. So a public function reads its arguments' layouts,
hands them to the primitives as parameters, and runs with those axes made Auto.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxmma._src.mesh.layout import (
    UNKNOWN,
    Layout,
    MeshAxis,
    fitted,
    names,
    names_in,
    shards,
    spec_of,
)

OutSharding = jax.P | NamedSharding | None


def mesh_of(arrays: Any, sharding: Any = None) -> AbstractMesh:
    """The context's mesh or, outside one, that of some arrays or a sharding. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    meshes += [sharding.mesh.abstract_mesh] if isinstance(sharding, NamedSharding) else []
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def requested(mesh: AbstractMesh, sharding: Any, rank: int) -> Layout:
    """The layout that a `PartitionSpec` or a `NamedSharding` describes."""
    whole = Layout(tuple(MeshAxis(name, mesh.shape[name]) for name in mesh.explicit_axes))
    entries = (*getattr(sharding, "spec", sharding).partitions, *[None] * rank)
    return whole.of(*map(whole.named, entries[:rank]))


def layout_of(mesh: AbstractMesh, x: Any) -> Layout:
    return requested(mesh, jax.typeof(x).sharding, x.ndim) if mesh.explicit_axes else UNKNOWN


def run(mesh: AbstractMesh, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with no Explicit axes. Type each of its results with `with_layout`."""
    if not mesh.explicit_axes:
        return function(*args)
    args = jax.tree.map(functools.partial(_plainly_typed, mesh), args)
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto):
        return function(*jax.sharding.reshard(args, NamedSharding(auto, jax.P())))


def call_outside(
    mesh: AbstractMesh,
    function: Callable[..., jax.Array],
    args: Sequence[jax.Array],
    layout: Layout,
) -> jax.Array:
    """Within `run`, calls a user's function on `mesh`, whose arrays it may have closed over."""
    if not mesh.explicit_axes:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        result = function(*(with_layout(mesh, x, layout) for x in args))
        hidden: jax.Array = run(mesh, lambda x: x, result)
    return hidden


def _plainly_typed(mesh: AbstractMesh, x: jax.Array) -> jax.Array:
    """A gradient can leave `run` only for a type that has a mesh, and no pending sum."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.empty and jnp.issubdtype(x.dtype, jnp.floating):
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.lax.select(True, x, x)
    if sharding.spec.reduced or sharding.spec.unreduced:
        return with_layout(mesh, x, layout_of(mesh, x))
    return x


def with_layout(mesh: AbstractMesh, x: jax.Array, layout: Layout) -> jax.Array:
    """Gives a result of `run` as much of a layout as divides its shape."""
    if not mesh.explicit_axes:
        return x
    splits = (fitted(layout[axis], x.shape[axis]) for axis in range(-x.ndim, 0))
    result: jax.Array = jax.sharding.reshard(x, NamedSharding(mesh, spec_of(splits)))
    return result


def like_argument(function: Callable[..., jax.Array], x: jax.Array, *static: Any) -> jax.Array:
    """Calls a function that resizes axes, and gives its result the argument's layout."""
    result: jax.Array
    result = (
        _like_argument(function, x, static) if mesh_of(x).explicit_axes else function(x, *static)
    )
    return result


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def _like_argument(function: Callable[..., Any], x: jax.Array, static: Any) -> jax.Array:
    mesh = mesh_of(x)
    return with_layout(mesh, run(mesh, lambda x: function(x, *static), x), layout_of(mesh, x))


def regroup(x: jax.Array, ranks: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> jax.Array:
    """Reshapes each run of `ranks[i]` axes to `shapes[i]`, however they are split."""
    if not mesh_of(x).explicit_axes:
        return x.reshape(sum(shapes, ()))
    result: jax.Array = _regroup(x, tuple(ranks), tuple(shapes))
    return result


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _regroup(
    x: jax.Array, ranks: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]
) -> jax.Array:
    """A run's split goes to the first of its new axes that it divides."""
    mesh = mesh_of(x)
    runs = itertools.starmap(range, itertools.pairwise((0, *itertools.accumulate(ranks))))
    layout, splits = layout_of(mesh, x).merged(*runs), []
    for shape, split in zip(shapes, layout.splits, strict=True):
        home = next((i for i, size in enumerate(shape) if size % shards(split) == 0), 0)
        splits += [split if i == home else () for i in range(len(shape))]
    return with_layout(mesh, run(mesh, lambda x: x.reshape(sum(shapes, ())), x), layout.of(*splits))


def with_explicit_types(residuals: Any, layout: Layout) -> Any:
    """Within `run`, types the arrays that a derivative saves, if they may leave a `shard_map`.

    There JAX would type them itself, as replicated. The rules that receive them call
    `without_explicit_types`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not (layout.explicit and mesh.manual_axes):
        return residuals
    mesh = mesh.update_axis_types(dict.fromkeys(names(layout.explicit), AxisType.Explicit))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(lambda x: with_layout(mesh, x, layout), residuals)


def without_explicit_types(leaves: Sequence[Any]) -> list[Any]:
    """The inverse of `with_explicit_types`.

    A constant that JAX has computed eagerly within `run` may have such a type too.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def hide(x: Any) -> Any:
        if isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes:
            return jax.sharding.reshard(x, NamedSharding(mesh, jax.P()))
        return x

    return list(leaves if mesh.empty or mesh.explicit_axes else map(hide, leaves))


def constrain(x: jax.Array, sharding: Any) -> jax.Array:
    """Applies an `out_sharding`: to the type along Explicit axes, as a constraint along Auto."""
    if sharding is None:
        return x
    mesh = mesh_of(x, sharding)

    def along(axes: tuple[Any, ...]) -> Any:
        spec = getattr(sharding, "spec", sharding)
        kept = (tuple(name for name in names_in(entry) if name in axes) for entry in spec)
        spec = jax.P(*(entry or None for entry in kept))
        return sharding.update(spec=spec) if isinstance(sharding, NamedSharding) else spec

    if not mesh.auto_axes:
        x = jax.sharding.reshard(x, sharding)
    elif not mesh.explicit_axes:
        x = jax.lax.with_sharding_constraint(x, sharding)
    else:
        x = jax.sharding.reshard(x, along(mesh.explicit_axes))
        x = jax.lax.with_sharding_constraint(x, along(mesh.auto_axes))
    return x
