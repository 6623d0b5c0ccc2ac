"""The canonical problems that every backend solves."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.formats import Format, ScaleType, has_independent_rows, padding_for
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.operand import Operand, Sharing


class Side(enum.IntEnum):
    """One of a product's two operands, and its index in any pair."""

    LHS = 0
    RHS = 1

    @property
    def other(self) -> "Side":
        return Side.RHS if self is Side.LHS else Side.LHS

    @property
    def result_axis(self) -> int:
        """Where its rows lie in [batch, M, N]."""
        return -2 if self is Side.LHS else -1

    @property
    def gradient_axis(self) -> int:
        """The gradient of lhs contracts N; that of rhs contracts M."""
        return self.other.result_axis


class Tolerance(enum.Enum):
    """The rows of the accuracy contract."""

    HIGHEST = 2e-5
    TIGHT = 1e-3
    LOOSE = 4e-3  # An operand may be rounded to bfloat16.

    @staticmethod
    def of(lhs: ScaleType | None, rhs: ScaleType | None, highest: bool) -> "Tolerance":
        """The row for operands with these block scales; None is a plain one."""
        if highest:
            return Tolerance.HIGHEST
        return Tolerance.TIGHT if lhs is not None and lhs is rhs else Tolerance.LOOSE


# A tensor core truncates as it accumulates. Past this K, sums move to float32 registers.
LONGEST_UNPROMOTED_K = 16384


_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class QuantizeSpec:
    """How to quantize [..., rows, K], or with `axis=-2` [..., K, rows], to the stored leaves.

    Attributes:
      floor_scales: Whether MX scales follow the OCP rule, and do not round up.
      hadamard: A transform along K that comes first. It pads K to whole groups.
      stacked: How many matrices `vmap` has joined along the rows. They share no scale.
      sharing: For the quantizers of both axes. The others pass over it.
    """

    format: Format
    axis: int = -1
    floor_scales: bool = False
    hadamard: Hadamard | None = None
    stacked: int = 1
    sharing: Sharing = Sharing.NONE

    @property
    def rounding_only(self) -> "QuantizeSpec":
        """What is left to do once the matrices are transformed and apart."""
        return QuantizeSpec(self.format, self.axis, self.floor_scales)

    @property
    def must_unstack(self) -> bool:
        """Whether stacked matrices would share a scale if they were quantized as one."""
        return self.stacked > 1 and not has_independent_rows(self.format)

    def transformed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = list(shape)
        sizes[self.axis] += -sizes[self.axis] % (self.hadamard.size if self.hadamard else 1)
        return tuple(sizes)

    def padding(self, shape: tuple[int, ...]) -> int:
        return padding_for(self.format, self.transformed_shape(shape)[self.axis])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """The plain array behind one of a product's operands, for a kernel that prepares it itself.

    Attributes:
      side: Which operand it is. The other operand was stored quantized.
      values: [batch, rows, K] in bfloat16, float16 or float32.
      spec: Gives exactly that operand from the rotated `values`, rounding to nearest; None leaves
        them plain. Its axis is -1, and it has no transform and no stacking.
      rotation: The length of the groups of K that `rotate` turns first, or 0.
    """

    side: Side = dataclasses.field(metadata=_STATIC)
    values: jax.Array
    spec: QuantizeSpec | None = dataclasses.field(metadata=_STATIC)
    rotation: int = dataclasses.field(default=0, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """[batch, M, K] x [batch, N, K] -> [batch, M, N]. The operands may be abstract.

    With `groups`, it is [1, M, K] x [G, N, K] -> [1, M, N]. If they are K-grouped, it is
    [1, M, K] x [1, N, K] -> [G, M, N], and an operand's `post_scale` has a matrix for each group.

    On a mesh, one dense operand may have a batch of 1, which all of the other's matrices share.
    With `sums_batch`, as in such an operand's gradient, the result does. Kernels see neither.

    A kernel may read `pending` in place of the operand that it names. Nothing then computes that
    operand.

    A layer's products come together, so that one launch or one sum across devices can serve them.
    Each of the `siblings` is another rhs, encoded and laid out as the first, with a result of its
    own. Or else each of the `terms` is another lhs and rhs, whose product is added to the first.
    """

    lhs: Operand
    rhs: Operand
    tolerance: Tolerance = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype[Any] = dataclasses.field(metadata=_STATIC)
    groups: Groups | None = None
    pending: Pending | None = None
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    siblings: tuple[Operand, ...] = ()
    terms: tuple[tuple[Operand, Operand], ...] = ()
    sums_batch: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, m, _ = self.lhs.shape
        if self.groups is not None and self.is_k_grouped:
            batch = self.groups.count
        elif self.shared_side is Side.LHS:
            batch = self.rhs.shape[0]
        return 1 if self.sums_batch else batch, m, self.rhs.shape[1]

    @property
    def shared_side(self) -> Side | None:
        """The dense operand whose one matrix meets each of the other's."""
        if self.groups is not None or self.lhs.shape[0] == self.rhs.shape[0]:
            return None
        return Side.LHS if self.lhs.shape[0] == 1 else Side.RHS

    @property
    def is_k_grouped(self) -> bool:
        return self.groups is not None and self.groups.k_grouped

    @property
    def is_unpadded(self) -> bool:
        return self.groups is not None and self.groups.unpadded

    @property
    def k(self) -> int:
        return self.lhs.shape[2]

    def with_operand(self, side: Side, operand: Operand) -> "Product":
        lhs, rhs = (operand, self.rhs) if side is Side.LHS else (self.lhs, operand)
        return dataclasses.replace(self, lhs=lhs, rhs=rhs)

    @property
    def weights(self) -> tuple[Operand, ...]:
        return self.rhs, *self.siblings

    @property
    def pairs(self) -> list[tuple[Operand, Operand]]:
        """Every lhs and rhs that are multiplied."""
        return [*((self.lhs, rhs) for rhs in self.weights), *self.terms]

    @property
    def is_simple(self) -> bool:
        """Whether it is one lhs times one rhs, and nothing more."""
        return self.epilogue.is_empty and not (self.siblings or self.terms)

    def map_side(self, side: Side, change: Callable[[Operand], Operand]) -> "Product":
        """Changes every lhs, or every rhs."""

        def changed(lhs: Operand, rhs: Operand) -> tuple[Operand, Operand]:
            return (change(lhs), rhs) if side is Side.LHS else (lhs, change(rhs))

        (lhs, rhs), *terms = (changed(*pair) for pair in (self.operands, *self.terms))
        siblings = self.siblings if side is Side.LHS else tuple(map(change, self.siblings))
        return dataclasses.replace(self, lhs=lhs, rhs=rhs, siblings=siblings, terms=tuple(terms))

    def parts(self, dtype: DTypeLike) -> list["Product"]:
        """A simple product for each pair."""
        rest = self.tolerance, np.dtype(dtype), self.groups, self.pending
        return [Product(lhs, rhs, *rest, sums_batch=self.sums_batch) for lhs, rhs in self.pairs]

    def as_one(self) -> "Product":
        """A simple product with as much work, to choose a kernel by. Its operands are abstract."""
        first = self.parts(self.dtype)[0]
        if self.terms:
            lhs, rhs = (_joined(operands, 2) for operands in zip(*self.pairs, strict=True))
            return dataclasses.replace(first, lhs=lhs, rhs=rhs)
        return first.with_operand(Side.RHS, _joined(self.weights, 1)) if self.siblings else first

    def fits_bfloat16(self, operand: Operand) -> bool:
        """Whether the contract holds with this operand's `data * scales` in bfloat16."""
        return operand.exact_in_bfloat16 or self.tolerance is Tolerance.LOOSE


def _joined(operands: Sequence[Operand], axis: int) -> Operand:
    """The first operand, abstract, and as long as all of them along an axis."""

    def joined(leaves: Sequence[Any]) -> Any:
        if any(leaf is None for leaf in leaves):
            return leaves[0]
        shape = list(leaves[0].shape)
        shape[axis] = sum(leaf.shape[axis] for leaf in leaves)
        return jax.ShapeDtypeStruct(shape, leaves[0].dtype)

    data, scales = (
        joined(leaves) for leaves in zip(*((x.data, x.scales) for x in operands), strict=True)
    )
    return dataclasses.replace(operands[0], data=data, scales=scales)
