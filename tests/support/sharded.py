"""Meshes of CPU devices, and what a program compiled for them does.

The number of devices is fixed when JAX starts, so the files that import this one run in a
process of their own: `python -m pytest tests/mesh/devices/check_*.py`.
"""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import families
import machine
from benchmarks.collectives import collectives
from jaxmma._src.backends.cpu import products
from jaxmma._src.mesh import joint_gather
from problems import assert_close

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# The checks read shapes from the kernels' calls, and only the decoding one shows each operand's.
products._MOST_TOKENS = dict.fromkeys(products._MOST_TOKENS, 32)

# These small arrays are gathered as a model's large ones are.
joint_gather._LEAST_BYTES = 0

# Devices differ from one device only in the order of their float32 sums.
SAME = 1e-5
both_kinds = pytest.mark.parametrize("kind", ["Explicit", "Auto"])


def mesh(kind, shape=(4, 2)):
    """`kind` is that of both axes, or of each as in "Explicit,Auto"."""
    types = [AxisType[name] for name in (kind.split(",") * 2)[:2]]
    devices = jax.devices()[: math.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), tuple(types), devices=devices)


def draw(*shapes):
    """Arrays whose largest magnitudes differ from shard to shard."""
    arrays = [families.gaussian(shape, seed) for seed, shape in enumerate(shapes)]
    return [x * np.linspace(0.5, 2, x.size, dtype=x.dtype).reshape(x.shape) for x in arrays]


class Program:
    """A function, compiled for its arguments and run."""

    def __init__(self, function, *args, **options):
        compiled = jax.jit(function, **options).lower(*args).compile()
        self.text, self.results = compiled.as_text(), compiled(*args)

    def moves(self, least=0):
        """The sorted (kind, dtype, bytes) of its collectives, from a size up."""
        return sorted(each[:3] for each in collectives(self.text) if each.size >= least)

    def kinds(self, least=0):
        return {move[:2] for move in self.moves(least)}

    def call_shapes(self):
        """The sorted matrix shape of the first result of each of jaxmma's handlers."""
        if reason := machine.native_refusal():
            pytest.skip(reason)
        shapes = re.findall(r'= \(?\w+\[([\d,]+)\].*custom_call_target="jaxmma_', self.text)
        return {tuple(sorted(map(int, shape.split(",")[-2:]))) for shape in shapes}


def assert_same(results, expected, bound=SAME):
    for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, np.asarray(wanted, np.float64), bound)


def assert_identical(results, expected):
    jax.tree.map(np.testing.assert_array_equal, results, expected)


def assert_sharded(x, spec):
    assert x.sharding.is_equivalent_to(jax.NamedSharding(x.sharding.mesh, spec), x.ndim)
