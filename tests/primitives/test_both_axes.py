"""The quantizer that reads a training tensor once, for both of its axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import jaxmma
import machine
import oracle
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.primitives.both_axes import quantize_both_axes
from problems import case_id

SHORT, LONG = Hadamard(16, 4), Hadamard(32, 8)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("format", "dtype", "hadamards", "stochastic"),
    [
        ("mxfp8", "bfloat16", {-1: None, -2: None}, False),
        ("mxfp6_e3m2", "float16", {-2: None, -1: LONG}, False),
        ("mxfp4", "bfloat16", {-1: None, -2: LONG}, True),
        ("nvfp4", "bfloat16", {-1: None, -2: SHORT}, True),
        ("nvfp4", "float32", {-2: LONG}, False),
        ("nvfp4_16x16", "float32", {-1: SHORT, -2: None}, False),
        ("fp8_1x128", "bfloat16", {-1: SHORT}, True),
        ("fp8_128x128", "bfloat16", {-1: None, -2: None}, False),
    ],
    ids=case_id,
)
@pytest.mark.parametrize("shape", [(2, 135, 264), (1, 7, 101)], ids=case_id)
def test_the_kernel_gives_the_bits_of_xla(shape, format, dtype, hadamards, stochastic):
    rng = np.random.default_rng(0)
    # On this grid a transform is exact in float32, in any order of its sums.
    x = (np.round(rng.standard_normal(shape) * 64) / 64 + 2.0**-7).astype(jnp.dtype(dtype))
    seeds = rng.integers(2**32, size=(2, shape[0], 2), dtype=np.uint32) if stochastic else None
    named = jaxmma.Format.named(format)
    specs = [QuantizeSpec(named, axis, hadamard=h) for axis, h in hadamards.items()]

    def program(implementation):
        return jax.jit(lambda x: quantize_both_axes(x, specs, seeds, implementation))

    assert machine.handlers(program("native").lower(x)) == ["quantize_both_axes"]
    got, expected = (jax.device_get(program(name)(x)) for name in ("native", "xla"))
    for axis in hadamards:
        # A sum that cancels may be a zero of either sign.
        values = [jax.jit(type(q[axis]).elements)(q[axis]) for q in (got, expected)]
        np.testing.assert_array_equal(*values)
        np.testing.assert_array_equal(got[axis].scales, expected[axis].scales)
        np.testing.assert_array_equal(got[axis].post_scale, expected[axis].post_scale)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("formats", "floor"),
    [
        (("fp8_1x128", "fp8_128x128"), False),
        (("fp8_128x128", "fp8_1x128"), False),
        (("mxfp8", "mxfp8"), True),
    ],
    ids=case_id,
)
def test_tiles_in_registers_beside_unusual_ones(formats, floor):
    x = families.varied((2, 384, 392))
    x[0, 5], x[0, :, 7], x[0, 128:256, :128] = 0, 0, 0
    x[1, :128, :128] *= 2.0**-70
    x[1, :128, 128:256] *= 2.0**70
    x[1, 130, 130], x[1, 300, 20] = np.nan, np.inf
    x = x.astype(jnp.bfloat16)
    specs = [
        QuantizeSpec(jaxmma.Format.named(f), a, floor)
        for f, a in zip(formats, (-1, -2), strict=True)
    ]
    run = jax.jit(lambda x: quantize_both_axes(x, specs, None, "native"))
    assert machine.handlers(run.lower(x)) == ["quantize_both_axes"]
    results = jax.device_get(run(x))
    for spec in specs:
        expected = oracle.quantize(oracle.swap(x, spec.axis), spec.format.name, floor=floor)
        got = results[spec.axis]
        np.testing.assert_array_equal(got.scales, expected.scales)
        np.testing.assert_array_equal(got.data[..., : x.shape[spec.axis]], expected.codes)


def test_a_checkpoint_does_not_quantize_an_unused_axis(pretend_gpu):
    pretend_gpu()
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    layer = jax.checkpoint(lambda x, w: jaxmma.scaled_dot(x, w, recipe="fp8").sum())
    handlers = machine.handlers(machine.lower_for_cuda(jax.value_and_grad(layer, (0, 1)), x, x))
    assert handlers.count("quantize_both_axes") == 1  # The output's gradient alone.


def test_float16_is_not_widened_without_a_transform(pretend_gpu):
    pretend_gpu()
    specs = [QuantizeSpec(jaxmma.Format.named("mxfp8"), axis) for axis in (-1, -2)]
    x = jax.ShapeDtypeStruct((1, 512, 256), jnp.float16)
    program = machine.lower_for_cuda(lambda x: quantize_both_axes(x, specs, None, None), x)
    assert machine.handlers(program) == ["quantize", "quantize"]
    assert "512x256xf32" not in program.as_text()
