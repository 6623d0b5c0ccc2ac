"""How a canonical product divides among devices.

Its factors are "m", "n" and "k", and "batch" if it is dense or "experts" if it is ragged.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.backends.xla.epilogue import apply_epilogue
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.formats import has_tensor_scale
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand, Sharing
from jaxmma._src.core.product import Pending, Product, Side, Tolerance
from jaxmma._src.mesh.layout import Layout, Split, names, shards, unused
from jaxmma._src.mesh.partition import Factor, Factors, Partition, Splits, whole_blocks
from jaxmma._src.primitives import joining
from jaxmma._src.primitives.partition import groups as group_sharding

RunShare = Callable[[Product], Sequence[jax.Array]]
_ROWS = {Side.LHS: "m", Side.RHS: "n"}


@dataclasses.dataclass(frozen=True)
class _ProductPartition(Partition):
    """The devices add up their results over each factor that those lack.

    Attributes:
      scatters: Whether such a sum may end up split. An epilogue's arrays need it whole.
      unreduced: Mesh axes along which it is left undone.
      nbytes: Those of each argument and result.
    """

    scatters: bool
    unreduced: Split
    nbytes: Sequence[int]

    def choose(self, wishes: Sequence[Splits]) -> tuple[Splits, Splits]:
        """An operand is gathered only along mesh axes that have other work."""
        (lhs, rhs, out), result = wishes, self.results[0]
        summed = [factor for factor in self.sizes if factor not in result]
        shared: Splits = {f: _common_start(lhs[f], rhs[f]) for f in summed if f in lhs}
        out, lhs, rhs = (
            {
                f: split if f in summed else unused(split, [self.unreduced])
                for f, split in own.items()
            }
            for own in (out, lhs, rhs)
        )
        nothing: Splits = dict.fromkeys((None, *self.sizes), ())
        before = self.extended(nothing, shared, out, lhs, rhs)
        if "experts" in self.sizes:  # Where both are split along one mesh axis, the smaller moves.
            experts: Splits = {"experts": (rhs | out)["experts"]}
            experts_stay = self.extended(nothing, experts, shared, out, lhs, rhs)
            before = min(before, experts_stay, key=self._bytes_on_a_device)

        # The sum is scattered over those of its mesh axes that the result is split along.
        after, across = before | dict.fromkeys(summed, ()), _summed_axes(result, before)
        for factor in result if self.scatters else ():
            have, wish = before[factor], out[factor]
            more = itertools.takewhile(across.__contains__, wish[len(have) :])
            if wish[: len(have)] == have:
                after = self.extended(after, {factor: (*have, *more)})
        return before, after

    def _bytes_on_a_device(self, splits: Splits) -> float:
        arrays = zip(self.nbytes, (*self.args, *self.results), strict=True)
        return sum(size / math.prod(shards(splits[f]) for f in own) for size, own in arrays)


def _common_start(first: Split, second: Split) -> Split:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(axis for axis, _ in pairs)


def _summed_axes(result: Factors, splits: Splits) -> Split:
    return sum((split for factor, split in splits.items() if factor not in result), ())


def _batch_factor(product: Product, side: Side) -> Factor | None:
    if product.groups is not None:
        return "experts" if side is Side.RHS and not product.is_k_grouped else None
    return None if side is product.shared_side else "batch"


def _grouped_factor(groups: Groups) -> Factor:
    return "k" if groups.k_grouped else "m"


def _result_factors(product: Product) -> Factors:
    if product.groups is not None:
        return "experts" if product.is_k_grouped else None, "m", "n"
    return None if product.sums_batch else "batch", "m", "n"


def partition(
    product: Product,
    run_share: RunShare,
    transposed_side: Side | None = None,
    unreduced: Split = (),
    exclusive_side: Side | None = None,
) -> Partition:
    """For the leaves of a product. `run_share` computes a product on one device.

    A `transposed_side` is [batch, K, rows]. The results are left `unreduced` along those axes.
    No other product reads the operands of an `exclusive_side`.
    """
    sizes: dict[Factor, list[int]] = collections.defaultdict(list)

    def operand_factors(side: Side, operand: Operand) -> list[Factors]:
        batch, rows = _batch_factor(product, side), _ROWS[side]
        factors = (batch, "k", rows) if side is transposed_side else (batch, rows, "k")
        blocks = operand.block or (1, 1, 1)
        for axis, factor in enumerate(factors):
            if factor is not None:
                whole = whole_blocks(operand.shape[axis], blocks[axis])
                sizes[factor] += whole, operand.data.shape[axis]
        sizes[factors[2]] += [1] * (operand.padding > 0)
        return _leaf_factors(operand, factors, "experts" if product.is_k_grouped else batch)

    def pair_factors(lhs: Operand, rhs: Operand) -> list[Factors]:
        return operand_factors(Side.LHS, lhs) + operand_factors(Side.RHS, rhs)

    # In the order of a product's fields.
    args, epilogue = pair_factors(*product.operands), product.epilogue
    result, pending = _result_factors(product), product.pending
    if (groups := product.groups) is not None:
        args.append(group_sharding.size_factors(groups, _grouped_factor(groups)))
        sizes[_grouped_factor(groups)] += group_sharding.row_sizes(groups, groups.is_padded)
        sizes["experts"].append(1 if jax.tree.leaves(epilogue) else groups.count)
    if pending is not None:
        args.append((_batch_factor(product, pending.side), _ROWS[pending.side], "k"))
    args += [(_batch_factor(product, Side.RHS), "n")] * len(jax.tree.leaves(epilogue.biases))
    args += [result] * (epilogue.residual is not None)
    for sibling in product.siblings:
        args += operand_factors(Side.RHS, sibling)
    for term in product.terms:
        args += pair_factors(*term)
    leaders = 0, len(jax.tree.leaves(product.lhs)), len(args)
    run = functools.partial(_run, product, run_share, transposed_side, unreduced)
    results = [result] * (1 if epilogue.gated else len(product.weights))
    scatters = not jax.tree.leaves(epilogue)
    nbytes = [math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(product)]
    nbytes += [math.prod(product.shape) * product.dtype.itemsize] * len(results)
    rows = None if exclusive_side is None else _ROWS[exclusive_side]
    exclusive = [index for index, factors in enumerate(args) if rows and rows in factors]
    return _ProductPartition(
        args, results, dict(sizes), leaders, run, scatters, unreduced, nbytes, exclusive=exclusive
    )


def local(product: Product, layouts: Sequence[Layout]) -> Product:
    """One device's share of a product, with abstract operands."""
    divided = partition(product, lambda share: ())
    splits, _ = divided.choose(divided.wishes(layouts))

    def shard(x: jax.Array, factors: Factors) -> jax.ShapeDtypeStruct:
        shape = [size // shards(splits[f]) for size, f in zip(x.shape, factors, strict=True)]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    share = _share(product, splits, map(shard, jax.tree.leaves(product), divided.args))
    return _partial_sum(share) if _summed_axes(divided.results[0], splits) else share


def _share(whole: Product, splits: Splits, leaves: Iterable[object]) -> Product:
    share: Product = jax.tree.unflatten(jax.tree.structure(whole), leaves)
    if (groups := share.groups) is not None:
        groups = group_sharding.share(groups, splits[_grouped_factor(groups)])
        return dataclasses.replace(share, groups=groups)
    if share.pending is not None and _scale_spans_shards(whole, share.pending, splits):
        return dataclasses.replace(share, pending=None)
    return share


def _partial_sum(share: Product) -> Product:
    """Sums travel in the result's dtype, as `dot_general`'s do, and only then are finished."""
    dtype = np.dtype(jnp.float32) if share.tolerance is Tolerance.HIGHEST else share.dtype
    return dataclasses.replace(share, epilogue=Epilogue(), dtype=dtype)


def _scale_spans_shards(whole: Product, pending: Pending, splits: Splits) -> bool:
    """Shards hold whole blocks, so only the scale of a whole row or matrix can span two."""
    if pending.spec is None:
        return False
    format, rows = pending.spec.format, splits[_ROWS[pending.side]]
    if whole.shared_side is pending.side.other:
        rows += splits["batch"]
    whole_axes = (has_tensor_scale(format) or length is None for length in format.block)
    return any(
        spans and split for spans, split in zip(whole_axes, (rows, splits["k"]), strict=True)
    )


def _leaf_factors(operand: Operand, factors: Factors, matrices: Factor | None) -> list[Factors]:
    leaves = [factors] * (1 if operand.scales is None else 2)
    if operand.post_scale is not None:
        leaves.append((matrices, None if operand.post_scale.shape[1] == 1 else factors[1], None))
    return leaves


def _run(
    whole: Product,
    run_share: RunShare,
    transposed_side: Side | None,
    unreduced: Split,
    before: Splits,
    after: Splits,
    *leaves: jax.Array,
) -> list[jax.Array]:
    share, factors = _share(whole, before, leaves), _result_factors(whole)
    summed = _summed_axes(factors, before)
    if experts := before.get("experts"):
        run_share = functools.partial(_own_experts, run_share, experts)
    if not (summed or unreduced):
        return list(run_share(share))
    scattered = [after[factor][len(before[factor]) :] for factor in factors]
    if summed == experts:  # One device has a row's whole sum, and the others zeros.
        return [_across_devices(out, summed, scattered, unreduced) for out in run_share(share)]
    part = _partial_sum(share)
    if scattered[2] and not scattered[1] and transposed_side is None and _is_symmetric(part):
        # A collective scatters rows. XLA would transpose the whole sum, not just this device's.
        (out,) = run_share(dataclasses.replace(part, lhs=part.rhs, rhs=part.lhs))
        sums = [_across_devices(out, summed, [scattered[0], scattered[2], ()], unreduced).mT]
    else:
        sums = [_across_devices(out, summed, scattered, unreduced) for out in run_share(part)]
    return apply_epilogue(share.epilogue, share.groups, sums, whole.dtype)


def _own_experts(run_share: RunShare, split: Split, share: Product) -> list[jax.Array]:
    assert share.groups is not None
    count = share.groups.count // shards(split)
    own, restore = joining.join_groups(share, lax.axis_index(names(split)) * count, count)
    return list(map(restore, run_share(own)))


def _is_symmetric(product: Product) -> bool:
    """Whether any kernel would take the two operands of one matrix as well in the other order."""
    is_dense = product.groups is None and product.pending is None
    unshared = (dataclasses.replace(x, sharing=Sharing.NONE) for x in product.operands)
    encodings = set(map(jax.tree.structure, unshared))
    return len(encodings) == 1 and product.shape[0] == 1 and is_dense and product.is_simple


def _across_devices(
    out: jax.Array, summed: Split, scattered: Sequence[Split], unreduced: Split
) -> jax.Array:
    """Adds up the devices' sums. Each axis ends up `scattered` over some of the `summed` axes."""
    for axis, split in enumerate(scattered):
        if split:
            out = lax.psum_scatter(out, names(split), scatter_dimension=axis, tiled=True)
    done = (*itertools.chain(*scattered), *unreduced)
    out = lax.psum(out, names(axis for axis in summed if axis not in done))
    if copies := names(axis for axis in unreduced if axis not in summed):
        out = jnp.where(lax.axis_index(copies) == 0, out, 0)  # Only one of them counts.
    return out
