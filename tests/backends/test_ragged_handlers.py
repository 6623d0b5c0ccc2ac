"""The grouped handlers refuse inconsistent buffers, and survive any sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import groups
import jaxmma
import machine
from ffi_calls import Call, check_corruptions
from groups import Problem
from jaxmma._src.backends import debug, planner
from jaxmma._src.core.groups import Groups

SIZES = np.int32([40, 0, 70, 26])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [name for name in planner.KERNELS if planner.KERNELS[name].grouped]
)
def test_products(kernel):
    machine.require_kernel(kernel)
    pairs = [("bfloat16", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_1x128")]
    pairs.append(("mxfp4", "mxfp4"))  # Half of an NVFP4 tensor scale would be none, which is valid.
    pairs += [("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp8")]
    problems = (Problem.drawn(kinds, (4, 136, 264, 512)) for kinds in pairs)
    problem = next(problem for problem in problems if kernel in problem.kernels())
    with debug.pin_kernel(kernel):
        call = Call.recorded(problem.call, problem.lhs.value, problem.rhs.value, SIZES)
    check_corruptions(call)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_the_weight_gradient_and_its_quantizer(recipe):
    x, w, dy = groups.operands(4, 300, 64, 96)

    def gradient(x, w, dy):
        return jax.vjp(lambda w: jaxmma.ragged_scaled_dot(x, w, SIZES, recipe=recipe), w)[1](dy)

    def residuals(x, w):
        return jax.vjp(lambda w: jaxmma.ragged_scaled_dot(x, w, SIZES, recipe=recipe), w)[1]

    product = Call.recorded(gradient, x, w, dy)
    assert product.attributes["groups"]["k_grouped"]
    check_corruptions(product)
    quantizer = Call.recorded(residuals, x, w)
    assert quantizer.name == "jaxmma_quantize_groups"
    check_corruptions(quantizer)


@pytest.mark.parametrize("rows", [1000, 2**31 - 1])
def test_bounds_do_not_overflow(rows):
    sizes = np.int32([5, -(2**31), 2**31 - 9, 2**31 - 1, 3])
    firsts, counted = jax.jit(lambda sizes: Groups(sizes, rows).bounds())(sizes)
    expected = [(span.start, span.stop - span.start) for span in groups.spans(sizes, rows)]
    assert list(zip(firsts.tolist(), counted.tolist(), strict=True)) == expected


@pytest.mark.gpu
def test_more_than_2_to_the_31_weights():
    """The last expert lies past 2^31 elements and 2^31 bytes."""
    count, k, n = 130, 4096, 4096
    one = jaxmma.quantize(jnp.ones((k, n), jnp.bfloat16), "mxfp8", 0)
    last = jnp.arange(count)[:, None, None] == count - 1
    w = jax.jit(lambda: jax.tree.map(lambda leaf: jnp.where(last, leaf, 0), one))()
    x = jaxmma.quantize(jnp.ones((24, k), jnp.bfloat16), "mxfp8")
    sizes = np.int32([8, *[0] * (count - 2), 16])
    for kernel in Problem.drawn(("mxfp8", "mxfp8"), (2, 24, 8, 128)).kernels():
        with debug.pin_kernel(kernel):
            out = np.asarray(jaxmma.ragged_scaled_dot(x, w, sizes), np.float32)
        assert (out[:8] == 0).all() and (out[8:] == k).all(), kernel
