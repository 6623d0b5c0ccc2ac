"""An MLP's hidden layer as its two halves, for a quantizer that computes it as it reads them."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxmma._src.core.epilogue import ACTIVATIONS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hidden:
    """`activation(gate) * up` or, with a `cotangent` of that, the gradients of gate and of up.

    The arrays have one shape and one dtype.
    """

    gate: jax.Array
    up: jax.Array
    activation: str = dataclasses.field(metadata={"static": True})
    cotangent: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gate.shape

    @property
    def count(self) -> int:
        """How many arrays it stands for."""
        return 1 if self.cotangent is None else 2

    def values(self) -> list[jax.Array]:
        """Those arrays, computed in float32 and rounded once."""
        if self.cotangent is None:
            return [self.combine(self.gate, self.up)]
        return list(jax.vjp(self.combine, self.gate, self.up)[1](self.cotangent))

    def combine(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        activated = ACTIVATIONS[self.activation](gate.astype(jnp.float32))
        return (activated * up.astype(jnp.float32)).astype(gate.dtype)
