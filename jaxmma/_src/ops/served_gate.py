"""Finds the MLPs whose gate may quantize the hidden layer."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.formats import Format
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.recipe import Recipe, operand_formats
from jaxmma._src.core.routing import Routing
from jaxmma._src.core.weight import CONTRACTED, FREE, QuantizedWeight, weight_layout
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import free_devices
from jaxmma._src.ops.projections import Projection
from jaxmma._src.primitives.served_gate import ServedGate

_HIDDEN_FORMAT = Format.named("fp8_1x128")
_MOST_STREAMED = 96  # So few rows for each matrix never reach a tiled GEMM.


def served_gate(
    x: Any,
    projections: Sequence[Projection],
    activation: object,
    recipe: str | Recipe | None,
    hidden_dtype: Any,
    routing: Routing | None = None,
) -> ServedGate | None:
    """For gate, up and down. Outside a trace, the gate's own call has already run."""
    if recipe is None or not (isinstance(x, jax.core.Tracer) and isinstance(activation, str)):
        return None
    tokens = math.prod(x.shape[:-1])
    rows = tokens if routing is None else routing.choices.size // projections[0].w.shape[0]
    if len(projections) != 3 or not isinstance(rows, int) or rows <= _MOST_STREAMED:
        return None
    weights = [_stored(projection.w) for projection in projections]
    gate, up, down = weights
    if gate is None or up is None or down is None or not gate.format == up.format == down.format:
        return None
    fits = (
        operand_formats(Recipe.named(recipe))[0] == _HIDDEN_FORMAT
        and x.dtype == hidden_dtype == jnp.bfloat16
        and all(projection.bias is None for projection in projections[:2])
        and free_devices(explicit.mesh_of((x, weights))) == 1
    )
    if not fits:
        return None
    axes = ([], [0], [1]) if routing is None else ([0], [1], [2])
    halves = tuple(Operand.stored(w).canonical(*axes) for w in (gate, up))
    return ServedGate(x.reshape(1, tokens, x.shape[-1]), halves, activation, routing)


def _stored(w: Any) -> QuantizedArray | None:
    """The array, if it is blocked along K and takes its input as it is."""
    if isinstance(w, QuantizedWeight):
        layout = weight_layout(w)
        w = w.array if layout.axes == CONTRACTED + FREE and not layout.hadamard else None
    return w if isinstance(w, QuantizedArray) and w.axis == -2 else None
