"""Stochastic rounding is unbiased, and the same in every implementation."""

import jax
import numpy as np
import pytest

import families
import jaxmma
import oracle
from machine import memcheck
from problems import case_id

DRAWS = 4096


def key(seed):
    return np.uint32([0, seed])


def rounded(x, format, seed, implementation):
    q = jaxmma.quantize(x, format, key=key(seed), implementation=implementation)
    return oracle.Encoded.read(q)


@pytest.mark.parametrize("format", ["mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "nvfp4", "fp8_1x128"])
def test_rounds_to_a_neighbour_without_bias(format, implementation):
    row = families.gaussian(128) * np.float32(2) ** -np.resize(np.arange(8, dtype=np.float32), 128)
    encoded = rounded(np.tile(row, (DRAWS, 1)), format, 1, implementation)
    assert np.all(encoded.scales == encoded.scales[0])
    values = encoded.values(np.float64)

    element = encoded.spec.element
    one = element.encode(np.ones_like(values, np.float32))
    scale = oracle.Encoded(format, one, encoded.scales, encoded.tensor_scale).values(np.float64)[0]
    grid = np.unique(element.values[np.isfinite(element.values)])
    assert np.all(np.abs(row / scale) <= element.largest * (1 + 1e-6)), "something clips"
    above = np.searchsorted(grid, row / scale).clip(1, len(grid) - 1)
    low, high = grid[above - 1] * scale, grid[above] * scale
    up = np.isclose(values, high, 1e-6, 0)
    assert np.all(up | np.isclose(values, low, 1e-6, 0))

    chance = ((row - low) / (high - low)).clip(0, 1)
    deviation = np.sqrt(chance * (1 - chance) / DRAWS)
    assert np.all(np.abs(up.mean(0) - chance) <= 5 * deviation + 2 / DRAWS)
    correlation = np.corrcoef(up[:, np.abs(chance - 0.5) < 0.4].T)
    assert np.abs(np.triu(correlation, 1)).max() < 6 / np.sqrt(DRAWS)


def test_the_key_decides_the_noise(implementation):
    x = np.stack([families.gaussian((8, 64))] * 2)
    first, again, other = (rounded(x, "mxfp4", seed, implementation).codes for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.mean(first != other) > 0.2
    assert np.mean(first[0] != first[1]) > 0.2


def test_values_on_the_grid_stay(implementation):
    x = oracle.quantize(families.gaussian((2, 8, 64)), "mxfp4").values()
    np.testing.assert_array_equal(rounded(x, "mxfp4", 1, implementation).values(), x)


def test_vmap_over_typed_keys(implementation):
    x = families.gaussian((8, 64))

    def quantize(data):
        typed = jax.random.wrap_key_data(data)
        return jaxmma.quantize(x, "mxfp4", key=typed, implementation=implementation)

    mapped = oracle.Encoded.read(jax.jit(jax.vmap(quantize))(np.stack([key(1), key(2)])))
    np.testing.assert_array_equal(mapped.codes[1], rounded(x, "mxfp4", 2, implementation).codes)


@pytest.mark.native
@pytest.mark.parametrize(
    ("format", "axis"),
    [
        *((format, -1 - i % 2) for i, format in enumerate(oracle.FORMATS)),
        memcheck("nvfp4", -1),
        ("mxfp8", -2),
    ],
    ids=case_id,
)
def test_native_bits_equal_xla_bits(format, axis):
    x = families.varied((2, 139, 301))
    native, portable = (
        jaxmma.quantize(x, format, axis, key=key(7), implementation=implementation)
        for implementation in ("native", "xla")
    )
    oracle.assert_same_bits(native, oracle.Encoded.read(portable))
