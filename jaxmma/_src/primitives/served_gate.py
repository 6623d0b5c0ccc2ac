"""Lets the gate of a served MLP quantize the hidden layer in its epilogue.

The product with `down` takes the gate's inputs as its `source`. If the planner gives both products
to tiled GEMMs, its lowering multiplies those itself, and XLA drops the gate's own call.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends import planner
from jaxmma._src.backends.debug import Pin
from jaxmma._src.backends.kernel import Fusion, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product
from jaxmma._src.core.routing import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ServedGate:
    """`activation(x @ gate) * (x @ up)` in bfloat16, for stored weights. All are canonical.

    With a `routing`, they are experts, and x has the tokens that their rows are copied from.
    """

    x: jax.Array
    weights: Sequence[Operand]
    activation: str = dataclasses.field(metadata={"static": True})
    routing: Routing | None = None


def with_hidden_from(
    target: Target, gate: Product, down: Product, implementation: str | Pin | None
) -> Product:
    """`down`, with the lhs that the gate's kernel writes. It is unchanged if there is no such."""

    def planned(product: Product) -> tuple[Fusion | None, Variant]:
        plan = planner.choose(product, target, implementation)
        kernel = planner.KERNELS.get(plan.kernel)
        return (kernel.fusion if kernel else None), plan._variant

    if 0 in (*gate.shape, gate.k, *down.shape) or gate.dtype != jnp.bfloat16 or down.k % 16:
        return down
    # The other kernels would read the plain hidden layer, and keep the gate's own call alive.
    (own, variant), (other, _) = planned(gate), planned(down)
    if not (own and own.run_quantizing and other and other.run_quantizing):
        return down
    if not (own.accepts(gate) and own.has_variant(gate, variant)):
        return down
    data, scales = own.run_quantizing(gate, variant)
    hidden = dataclasses.replace(down.lhs, data=data, scales=scales, padding=0)
    return dataclasses.replace(down, lhs=hidden)
