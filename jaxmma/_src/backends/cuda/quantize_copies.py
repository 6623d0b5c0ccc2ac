"""The quantizer that gathers a mixture's rows as it reads."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends.cuda import routing as routing_kernels
from jaxmma._src.backends.cuda.quantize_hidden import call_computing
from jaxmma._src.backends.target import Target
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.core.routing import Routing

_GATHERED_FORMATS = ("mxfp8", "fp8_1x128", "fp8_128x128")


def gathers(
    target: Target,
    x: jax.Array,
    routing: Routing,
    weights: jax.Array | None,
    specs: Sequence[QuantizeSpec],
) -> bool:
    """Whether `quantize_copies` takes these."""
    fits = x.dtype == jnp.bfloat16 and all(spec.format.name in _GATHERED_FORMATS for spec in specs)
    return (
        fits and routing_kernels.available(target) and routing_kernels.can_read(x, routing, weights)
    )


def quantize_copies(
    x: jax.Array,
    routing: Routing,
    weights: jax.Array | None,
    groups: Groups,
    specs: Sequence[QuantizeSpec],
) -> list[jax.Array]:
    """For each spec, the data and scales of each row's token in x, times its choice's weight."""
    inputs, attributes = routing_kernels.arguments(x, routing, weights)
    shape = 1, groups.rows, x.shape[1]
    return call_computing("copies", inputs, shape, 1, groups, specs, **attributes)
