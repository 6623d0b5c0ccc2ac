"""Projections of one input, as few products as their weights allow, each with its epilogue."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmma._src.backends.ffi import WIDE_TYPES
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.hadamard import Unrotated
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.core.weight import CONTRACTED, FREE, QuantizedWeight, weight_layout
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.explicit import OutSharding
from jaxmma._src.ops import canonical, placement
from jaxmma._src.ops.arguments import Call, parse_call, promoted, recipe_product
from jaxmma._src.ops.canonical import Argument
from jaxmma._src.ops.dot import _placed, scaled_dot
from jaxmma._src.ops.weight_dot import weight_dot
from jaxmma._src.primitives.gated_dot import Output, bind_layer
from jaxmma._src.primitives.served_gate import ServedGate

# Beside stored weights, this recipe gives the values and gradients of having none.
UNQUANTIZED = Recipe(None, None, None)


class Projection(NamedTuple):
    """A checked weight [K, N], and its bias [N] or None."""

    w: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class Options:
    """What a layer hands on to its products."""

    recipe: str | Recipe | None
    key: jax.Array | None
    out_sharding: OutSharding
    implementation: str | None


def project(
    x: Any,
    projections: Sequence[Projection],
    options: Options,
    activation: str | Callable[..., jax.Array] | None = None,
    gated: bool = False,
    residuals: Sequence[Any] = (None,),
    source: Hidden | ServedGate | None = None,
) -> list[Output]:
    """The results of a layer. Whatever a product's epilogue cannot hold is applied after it.

    `source` is what x was computed from.
    """
    named = None if callable(activation) else activation
    finish = Epilogue(activation=named, gated=gated and not callable(activation))
    families: dict[Hashable, list[int]] = {}
    for index, projection in enumerate(projections):
        families.setdefault(_family(x, projection, options), []).append(index)

    if len(families) == 1 and None not in families:
        if not callable(activation) and _can_fuse(x, projections, residuals):
            finish, residuals = dataclasses.replace(finish, residual=residuals[0]), [None]
        outputs = _together(x, projections, options, finish, source)
        if not callable(activation) and all(residual is None for residual in residuals):
            return outputs
        results = [output.value for output in outputs]
    else:
        sums: dict[int, Output] = {}
        for family, indices in families.items():
            own = [projections[index] for index in indices]
            found = (
                _apart(x, own, options)
                if family is None
                else _together(x, own, options, Epilogue())
            )
            sums.update(zip(indices, found, strict=True))
        results = finish.activate([sums[index].value for index in range(len(projections))])
    if callable(activation):
        results = [activation(*results)] if gated else list(map(activation, results))
    return [
        Output(
            out if residual is None else explicit.constrain(out + residual, options.out_sharding)
        )
        for out, residual in zip(results, residuals, strict=True)
    ]


def projection_dtype(x: Any, projection: Projection, residual: Any = None) -> np.dtype[Any]:
    """That of the formula written with `scaled_dot`."""
    plain = [each for each in (x, projection.w) if not isinstance(each, QuantizedArray)]
    product = promoted([jax.ShapeDtypeStruct((), each.dtype) for each in plain])
    others = [each for each in (projection.bias, residual) if each is not None]
    return promoted([jax.ShapeDtypeStruct((), product), *others])


def _family(x: Any, projection: Projection, options: Options) -> Hashable:
    """What the weights of one product have in common. None is for those that join none."""
    w, rotation, dtype = projection.w, 0, projection_dtype(x, projection)
    if isinstance(w, QuantizedWeight):
        layout = weight_layout(w)
        if layout.axes != CONTRACTED + FREE:
            return None
        w, rotation = w.array, layout.hadamard
    stored = isinstance(w, QuantizedArray)
    joins = w.axis == -2 if stored else options.recipe is not None
    if not joins or isinstance(x, QuantizedArray) or dtype not in WIDE_TYPES:
        return None
    split = placement.operand_layout(explicit.mesh_of((x, w)), Argument(w, None))
    return w.format if stored else w.dtype, rotation, dtype, split


def _can_fuse(x: Any, projections: Sequence[Projection], residuals: Sequence[Any]) -> bool:
    """Whether an epilogue takes the residual. On a mesh, it would keep a sum from scattering."""
    residual, first = residuals[0], projections[0]
    if len(projections) > 1 or residual is None:
        return False
    mesh = explicit.mesh_of((x, first, residual))
    return (
        residual.shape == (*x.shape[:-1], first.w.shape[1])
        and projection_dtype(x, first, residual) in WIDE_TYPES
        and all(mesh.shape[name] == 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
    )


def _apart(x: Any, projections: Sequence[Projection], options: Options) -> list[Output]:
    results = []
    for w, bias in projections:
        multiply: Any = weight_dot if isinstance(w, QuantizedWeight) else scaled_dot
        out = multiply(x, w, (((x.ndim - 1,), (0,)), ((), ())), **vars(options))
        results.append(Output(out if bias is None else out + bias))
    return results


def _together(
    x: Any,
    projections: Sequence[Projection],
    options: Options,
    finish: Epilogue,
    source: Hidden | Unrotated | ServedGate | None = None,
) -> list[Output]:
    """One product, for weights of one family."""
    first = projections[0].w
    dtype = projection_dtype(x, projections[0], finish.residual)
    if isinstance(first, QuantizedWeight) and (size := weight_layout(first).hadamard):
        # A device holds whole blocks of K, and so whole groups if those are the same.
        source = Unrotated(x, size) if size == first.array.format.block[1] else None
        x = weight_layout(first).rotated(x, -1)
    rights, calls = [], []
    for w, _ in projections:
        left, right, call = parse_call(
            (x, None), (w.array if isinstance(w, QuantizedWeight) else w, None), None, None, dtype,
            options.recipe, options.key, options.out_sharding, options.implementation,
        )  # fmt: skip
        rights.append(right)
        calls.append(dataclasses.replace(call, recipe=call.recipe or UNQUANTIZED))
    epilogue = dataclasses.replace(finish, biases=tuple(bias for _, bias in projections))
    if explicit.mesh_of((left, rights)).empty:  # The operands may be on one device.
        calls = [dataclasses.replace(call, out_sharding=None) for call in calls]
    outputs = _placed_product(left, rights, epilogue, tuple(calls), options.key, source)
    return [Output(explicit.constrain(out, options.out_sharding), own) for out, own in outputs]


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _placed_product(
    left: Argument,
    rights: Sequence[Argument],
    epilogue: Epilogue,
    calls: tuple[Call, ...],
    key: jax.Array | None,
    source: Hidden | Unrotated | ServedGate | None,
) -> list[Output]:
    if not epilogue.is_empty:  # It needs the whole sum.
        calls = tuple(map(_with_whole_sum, calls))
    meshes, calls, layouts = zip(*map(_placed, [left] * len(calls), rights, calls), strict=True)
    left = placement.entering(left, calls[0].layouts[0])
    rights = [placement.entering(right, calls[0].layouts[1]) for right in rights]
    outputs = explicit.run(
        meshes[0], functools.partial(_bind, calls), left, rights, epilogue, key, source
    )
    return [
        jax.tree.map(lambda out, layout=layout: placement.leaving(meshes[0], out, layout), output)
        for output, layout in zip(outputs, layouts, strict=False)
    ]


def _with_whole_sum(call: Call) -> Call:
    spec: Any = getattr(call.out_sharding, "spec", call.out_sharding)
    if spec is None or not spec.unreduced:
        return call
    return dataclasses.replace(call, out_sharding=jax.P(*spec.partitions))


def _bind(
    calls: Sequence[Call],
    left: Argument,
    rights: Sequence[Argument],
    epilogue: Epilogue,
    key: jax.Array | None,
    source: Hidden | Unrotated | ServedGate | None,
) -> list[Output]:
    call, residual = calls[0], epilogue.residual
    assert call.recipe is not None
    product = recipe_product(left, rights[0], call, call.recipe, key)
    siblings = [canonical.recipe_operand(right, call.axes.rhs)[0] for right in rights[1:]]
    biases = [bias if bias is None else bias.astype(call.dtype)[None] for bias in epilogue.biases]
    if residual is not None:
        *rows, columns = residual.shape
        residual = residual.astype(call.dtype).reshape(1, math.prod(rows), columns)
    epilogue = dataclasses.replace(epilogue, biases=tuple(biases), residual=residual)
    if not isinstance(source, ServedGate):
        source = jax.tree.map(
            lambda x: canonical.recipe_operand(Argument(x, None), call.axes.lhs)[0].data, source
        )
    product = dataclasses.replace(
        product, siblings=tuple(siblings), epilogue=epilogue, source=source
    )
    outputs = zip(calls, bind_layer(product), strict=False)
    return [jax.tree.map(own.axes.arrange, output) for own, output in outputs]
