"""Ragged products with known answers: each group is a dense product of its own."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np

import duties
import families
import jaxmma
import layers
import machine
import oracle
from jaxmma._src.backends import debug, planner
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance
from jaxmma._src.ops import ragged
from problems import HIGHEST, LOOSE, TIGHT, Side, accepting, assert_none, side, violation


def spans(sizes, rows):
    """Each group's rows, as the docs define them."""
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0)), rows)
    return [slice(*pair) for pair in zip([0, *ends[:-1]], ends, strict=True)]


def awkward_sizes(count, rows):
    """Named sizes for `count` groups, 4 or more, in 300 or more rows. They share a compilation."""
    rng, rest = np.random.default_rng(count), [0] * (count - 4)
    sizes = {
        "even": rng.multinomial(rows, np.ones(count) / count),
        "1 and 129": [1, 0, 129, rows - 130, *rest],
        "first holds all": [rows, 0, 0, 0, *rest],
        "last holds all": [*rest, 0, 0, 0, rows],
        "short": [*rest, 0, 9, 128, 17],
        "none": [0] * count,
        "negative": [-5, 140, -(2**31), 30, *rest],
        "too many": [rows - 20, *rest, 2**31 - 1, 2**31 - 1, 7],
    }
    return {name: np.asarray(value, np.int32) for name, value in sizes.items()}


def by_group(out, reference, bound, sizes):
    """How a result with groups of rows breaks the contract, as a whole or in one group."""
    out, rows = np.asarray(out), spans(sizes, len(reference))
    if np.any(out[rows[-1].stop :] != 0):
        return "rows of no group are not zero"
    parts = (slice(None), *(own for own in rows if own.stop - own.start >= 8))
    found = ((own, violation(out[own], reference[own], bound)) for own in parts)
    return next((f"{own}: {what}" for own, what in found if what), None)


@dataclasses.dataclass(frozen=True)
class Problem:
    """[M, K] x [G, K, N], for any sizes."""

    lhs: Side
    rhs: Side
    precision: str | None = None
    dtype: str = "float32"

    @staticmethod
    def drawn(kinds, shape, family="gaussian", **options):
        count, m, n, k = shape
        lhs, rhs = families.operands(family, (m, count * n, k))
        return Problem.rounded(kinds, lhs, rhs.reshape(count, n, k), **options)

    @staticmethod
    def rounded(kinds, lhs, rhs, **options):
        """From [M, K] and [G, N, K]."""
        return Problem(side(kinds[0], lhs), side(kinds[1], oracle.swap(rhs, -2), -2), **options)

    @property
    def bound(self):
        if self.precision == "highest":
            return HIGHEST
        scale_type = self.lhs.scale_type
        return TIGHT if scale_type and scale_type == self.rhs.scale_type else LOOSE

    def reference(self, sizes):
        lhs, rhs = self.lhs.exact, self.rhs.exact
        out = np.zeros((len(lhs), rhs.shape[2]))
        for rows, matrix in zip(spans(sizes, len(lhs)), rhs, strict=True):
            out[rows] = lhs[rows] @ matrix
        return out

    def call(self, lhs, rhs, sizes):
        return jaxmma.ragged_scaled_dot(lhs, rhs, sizes, self.precision, self.dtype)

    @functools.cached_property
    def product(self):
        """The canonical product that kernels are asked about."""
        sizes = np.zeros(len(self.rhs.exact), np.int32)
        watch = mock.patch.object(ragged, "bind_dot", wraps=ragged.bind_dot)
        with watch as bind_dot, jax.disable_jit():
            jax.eval_shape(lambda *args: self.call(*args), self.lhs.value, self.rhs.value, sizes)
        return bind_dot.call_args.args[0]

    def request(self):
        kinds = duties.kind(self.lhs, -1), duties.kind(self.rhs, -2)
        shape = (*self.product.shape, self.product.k)
        return duties.Request(*kinds, self.precision is not None, True, shape)

    def kernels(self, among=None):
        """The grouped kernels that accept it here; None stands for the planner's choice."""
        names = [name for name in among or machine.kernels() if name != planner.XLA]
        return accepting(names, self.product, self.request()) or [None]

    def run(self, sizes, kernel=None, variant=None):
        if kernel is None:
            return np.asarray(self.call(self.lhs.value, self.rhs.value, sizes))
        with debug.pin_kernel(kernel, variant):
            return self.run(sizes)

    def check(self, named_sizes, every_variant=False):
        references = {name: self.reference(sizes) for name, sizes in named_sizes.items()}
        violations = {}
        for kernel in self.kernels():
            tiled = every_variant and kernel
            for variant in planner.KERNELS[kernel].variants(self.product) if tiled else [None]:
                for name, sizes in named_sizes.items():
                    out = self.run(sizes, kernel, variant)
                    found = by_group(out, references[name], self.bound, sizes)
                    violations[f"{kernel} {variant} {name}"] = found
        assert_none(violations)


def weight_gradient(kinds, sizes, rows, m, n):
    """A K-grouped product with a post-scale for each group and row, and its answer."""
    padded = Groups(sizes, rows, k_grouped=True)
    lengths = [own.stop - own.start for own in spans(sizes, rows)]
    firsts = np.cumsum([0, *(-(-length // 128) * 128 for length in lengths)])
    place = np.arange(padded.padded_rows)
    own = (firsts[:-1, None] <= place) & (place < (firsts[:-1] + lengths)[:, None])

    rng, operands, values = np.random.default_rng(0), [], []
    for kind, x in zip(kinds, families.operands("gaussian", (1, m, n, len(place))), strict=True):
        encoded = oracle.quantize(x * own.any(0), kind)
        if kind == "nvfp4":
            encoded = dataclasses.replace(encoded, tensor_scale=np.ones_like(encoded.tensor_scale))
            encoded.scales[0, 2, ::3] |= 0x80
        post_scale = rng.uniform(0.5, 2, (len(sizes), x.shape[1], 1)).astype(np.float32)
        operand = Operand.stored(encoded.array(-1))
        operands.append(dataclasses.replace(operand, post_scale=post_scale))
        values.append(encoded.values(np.float64) * post_scale * own[:, None])
    product = Product(*operands, Tolerance.TIGHT, np.dtype("float32"), padded)
    return product, values[0] @ values[1].mT


def operands(count, m, n, k):
    """x, w and dy, on a grid where a Hadamard transform is exact."""
    x, w, dy = layers.operands((m, n, count * k))
    return x[:, :k], w.reshape(count, k, n), dy[:, :n]


def layer(x, w, dy, sizes, recipe):
    """The output and both gradients, with their bounds, from a dense layer for each group."""
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    bounds = [LOOSE] * 3
    for group, rows in enumerate(spans(sizes, len(x))):
        if rows.stop > rows.start:
            exact, bounds = zip(*layers.products(x[rows], w[group], dy[rows], recipe), strict=True)
            y[rows], dx[rows], dw[group] = exact
    return list(zip((y, dx, dw), bounds, strict=True))


def layer_violations(results, expected, sizes):
    (y, dx, dw), (exact, bound) = results, expected[2]
    matrices = (violation(*pair, bound) for pair in zip(np.asarray(dw), exact, strict=True))
    return {
        "output": by_group(y, *expected[0], sizes),
        "input gradient": by_group(dx, *expected[1], sizes),
        "weight gradient": next((f"{i}: {what}" for i, what in enumerate(matrices) if what), None),
    }
