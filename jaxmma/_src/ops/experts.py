"""The ragged products of a mixture of experts, as few as their weights allow."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from jaxmma._src.backends import planner
from jaxmma._src.backends.ffi import WIDE_TYPES
from jaxmma._src.backends.xla.epilogue import apply_epilogue
from jaxmma._src.core.array import QuantizedArray, swap_shape_if
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.product import Side
from jaxmma._src.core.recipe import Recipe, operand_formats
from jaxmma._src.core.routing import Routing
from jaxmma._src.core.weight import CONTRACTED, FREE, QuantizedWeight, weight_layout
from jaxmma._src.mesh import explicit, unreduced
from jaxmma._src.mesh.layout import Layout, free_devices
from jaxmma._src.ops import canonical, placement
from jaxmma._src.ops.arguments import Call, recipe_product
from jaxmma._src.ops.canonical import Argument
from jaxmma._src.ops.projections import UNQUANTIZED, Options, Projection, projection_dtype
from jaxmma._src.ops.quantize import dequantize
from jaxmma._src.ops.ragged import bind_ragged, parse_ragged_call, warn_of_misplaced_blocks
from jaxmma._src.primitives import gather
from jaxmma._src.primitives.backward_order import weighted_sum
from jaxmma._src.primitives.both_axes import both_axes_p
from jaxmma._src.primitives.combined_dot import bind_combined_dot
from jaxmma._src.primitives.dot import scaled_dot_p
from jaxmma._src.primitives.gated_dot import Output, bind_layer
from jaxmma._src.primitives.gather import Combination, Copies
from jaxmma._src.primitives.quantize import quantize_p
from jaxmma._src.primitives.recipe_dot import quantized_once
from jaxmma._src.primitives.rules import Aval, Layouts
from jaxmma._src.primitives.served_gate import ServedGate

# Copying an expert and then quantizing it moves about this many times the bytes of the latter.
_COPYING_COST = 3


@dataclasses.dataclass(frozen=True)
class ExpertOptions(Options):
    """`is_transpose` is said of a product's weights, as in an `Argument`."""

    is_transpose: bool

    @property
    def native(self) -> bool:
        return self.implementation != planner.XLA


class Tokens(NamedTuple):
    """Rows that are still to be copied from x, [T, K]."""

    x: Any
    routing: Routing


def place_experts(
    mesh: AbstractMesh, rows: Layout, projections: Sequence[Projection], defers: bool
) -> tuple[list[Projection], Layouts]:
    """Readies the weights of one product for `explicit.run`, and lays it out by the last.

    If it `defers`, the gradients of `reduced` weights stay unreduced.
    """

    def layout_of(w: Any) -> Layout:
        if isinstance(w, QuantizedWeight):
            return rows.of() if _must_decode(w) else layout_of(w.array)
        return placement.operand_layout(mesh, Argument(w, None))

    *others, layout = (layout_of(projection.w) for projection in projections)
    if not defers or any(other.unreduced != layout.unreduced for other in others):
        layout = layout.leaving(())
    ready = [each._replace(w=unreduced.from_reduced(each.w, layout)) for each in projections]
    return ready, placement.place_ragged(mesh, rows, layout)


def project_rows(
    rows: Output | Tokens,
    projections: Sequence[Projection],
    groups: Groups,
    epilogue: Epilogue,
    options: ExpertOptions,
    layouts: Layouts,
    combination: Combination | None = None,
) -> list[Output]:
    """Multiplies each row by its expert in each weight, and leaves out the biases.

    A `combination` adds up the rows of the result, if there is one weight and no epilogue.
    """
    x, routing, source = (
        (*rows, None) if isinstance(rows, Tokens) else (rows.value, None, rows.source)
    )
    weights = [_usable(projection.w) for projection in projections]

    def project(x: Any, weights: Sequence[Any]) -> list[Output]:
        if len(set(map(_family, weights))) == 1:
            rest = epilogue, options, layouts, source, combination
            return _project(x, routing, weights, groups, *rest)
        sums = [
            _project(x, routing, [w], groups, Epilogue(), options, layouts)[0].value
            for w in weights
        ]
        return _finished(epilogue, sums)

    def is_saved(primitive: Primitive, *args: Aval, **_: object) -> bool:
        """The backward pass keeps x, and copies its rows again. That costs it no more time."""
        quantizes = primitive in (both_axes_p, quantize_p)
        experts = swap_shape_if(weights[0].shape, -2 if options.is_transpose else -1)
        return primitive is scaled_dot_p or (quantizes and args[0].shape == experts)

    if routing is None:
        return project(x, weights)
    results: list[Output] = jax.checkpoint(project, policy=is_saved)(x, weights)
    return results


def _must_decode(w: Any) -> bool:
    return isinstance(w, QuantizedWeight) and weight_layout(w).axes != CONTRACTED + FREE


def _usable(w: Any) -> Any:
    if _must_decode(w):
        planner.warn_slow_path(
            f"{w} was not quantized as [G, K, N] experts, so moe decodes it first; quantize it "
            "with jaxmma.quantize(w, format, axis=1)"
        )
        return dequantize(w, w.dtype)
    return w


def _family(w: Any) -> Hashable:
    """What the weights of one product have in common."""
    if isinstance(w, QuantizedWeight):
        return _family(w.array), weight_layout(w)
    return (w.format, w.axis) if isinstance(w, QuantizedArray) else w.dtype


def _finished(epilogue: Epilogue, sums: Sequence[jax.Array]) -> list[Output]:
    dtype = jnp.result_type(*sums)
    if dtype not in WIDE_TYPES or epilogue.is_empty:  # An epilogue works in float32.
        return list(map(Output, epilogue.activate(sums)))
    return list(map(Output, apply_epilogue(epilogue, None, sums, dtype)))


def _project(
    x: Any,
    routing: Routing | None,
    weights: Sequence[Any],
    groups: Groups,
    epilogue: Epilogue,
    options: ExpertOptions,
    layouts: Layouts,
    source: Hidden | ServedGate | None = None,
    combination: Combination | None = None,
) -> list[Output]:
    """For weights of one family. `source` is what x was computed from."""
    dtype = projection_dtype(x, Projection(weights[0], None))
    if isinstance(weights[0], QuantizedWeight):
        layout, weights = weight_layout(weights[0]), [w.array for w in weights]
        if layout.hadamard:
            x = layout.rotated(dequantize(x) if isinstance(x, QuantizedArray) else x, -1)
    elif _quantizes_idle_experts(weights[0], groups, options.recipe):
        weights, groups = _busy_experts(weights, groups)
    rows = x
    if routing is not None and isinstance(x, QuantizedArray):
        rows = x[routing.tokens]
    elif routing is not None:
        rows = gather.copy_tokens(routing, x, options.native)

    def parsed(w: Any) -> tuple[Argument, Argument, Call]:
        left, right, _, call = parse_ragged_call(
            rows, w, jax.ShapeDtypeStruct((groups.count,), jnp.int32), None, dtype,
            options.recipe, options.key, options.implementation,
        )  # fmt: skip
        warn_of_misplaced_blocks(left, right, call)
        right = dataclasses.replace(right, is_transpose=options.is_transpose)
        return left, right, dataclasses.replace(call, layouts=layouts)

    misplaced = isinstance(weights[0], QuantizedArray) and weights[0].axis != -2
    is_usual = dtype in WIDE_TYPES and 0 not in weights[0].shape and not misplaced
    if isinstance(x, QuantizedArray) or not is_usual:
        sums = [bind_ragged(call, a, b, groups, options.key) for a, b, call in map(parsed, weights)]
        if combination is not None:
            return [Output(weighted_sum(combination, sums[0]))]
        return _finished(epilogue, sums)

    left, right, call = parsed(weights[0])
    product = recipe_product(left, right, call, call.recipe or UNQUANTIZED, options.key, groups)
    others = (dataclasses.replace(right, value=w) for w in weights[1:])
    siblings = (canonical.recipe_operand(other, call.axes.rhs)[0] for other in others)
    product = dataclasses.replace(
        product,
        siblings=tuple(siblings),
        epilogue=epilogue,
        source=jax.tree.map(lambda x: x[None], source) if isinstance(source, Hidden) else source,
    )
    if combination is not None:
        return [Output(bind_combined_dot(product, combination))]
    if routing is not None:
        tokens = lax.stop_gradient(x.astype(product.lhs.data.dtype))
        copies = Copies(tokens, routing, None, options.native)
        quantized = quantized_once(product.params, copies, groups)
        product = dataclasses.replace(product, quantized_lhs=quantized, source=copies)
    outputs: list[Output] = jax.tree.map(lambda out: out[0], bind_layer(product))
    return outputs


def _quantizes_idle_experts(w: Any, groups: Groups, recipe: str | Recipe | None) -> bool:
    """Whether most experts must be without rows, and a recipe would quantize them all the same."""
    if recipe is None or isinstance(w, QuantizedArray) or not isinstance(groups.rows, int):
        return False
    if free_devices(explicit.mesh_of(w)) > 1:  # The copies would cross devices.
        return False
    quantizes = operand_formats(Recipe.named(recipe))[Side.RHS] is not None
    return quantizes and _COPYING_COST * groups.rows <= groups.count


def _busy_experts(weights: Sequence[jax.Array], groups: Groups) -> tuple[list[jax.Array], Groups]:
    """Copies as many experts as there are rows: those that have some, in order, come first."""
    order = Routing.sorting((groups.sizes == 0).astype(jnp.uint32)[:, None], 1).first(groups.rows)
    busy = Groups(order.copy_tokens(groups.sizes), groups.rows)
    return [gather.copy_tokens(order, w) for w in weights], busy
