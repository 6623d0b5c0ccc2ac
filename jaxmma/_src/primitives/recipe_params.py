"""What the two primitives of a recipe know before they see any values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmma._src.backends import planner
from jaxmma._src.backends.debug import Pin
from jaxmma._src.core.formats import Format, has_local_scales
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.operand import Operand, Sharing
from jaxmma._src.core.product import QuantizeSpec, Side, Tolerance
from jaxmma._src.core.recipe import Recipe, hadamard_size, is_mx, operand_formats
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import Layout, free_devices
from jaxmma._src.primitives import gather, quantize_hidden
from jaxmma._src.primitives.both_axes import quantize_both_axes
from jaxmma._src.primitives.dot import unpinned
from jaxmma._src.primitives.quantize_hidden import Computed
from jaxmma._src.primitives.rules import UNPLACED, Layouts

_SHARED_FORMAT = Format.named("mxfp8")
_SHARED_TILE = 128


class Rounding(NamedTuple):
    """How an array becomes one operand. It stays plain without a format."""

    format: Format | None
    hadamard: Hadamard | None = None
    sharing: Sharing = Sharing.NONE


Roundings = Mapping[int, Rounding]  # By the axis that becomes K.


@dataclasses.dataclass(frozen=True)
class RecipeParams:
    """The static part of a product under a recipe.

    Attributes:
      transposed: For each side, whether it is [batch, K, rows] and not [batch, rows, K].
      constant: The side that came already quantized, if any.
      tolerance: That of the forward product.
      stacked: For each side, how many matrices `vmap` has joined along its rows.
      layouts: Those of the forward product, where no side is transposed.
      joins_batch: Whether the batch of lhs is more of its rows, which all meet one rhs.
    """

    recipe: Recipe
    transposed: tuple[bool, ...]
    constant: Side | None
    tolerance: Tolerance
    dtype: np.dtype[Any]
    implementation: str | Pin | None
    stacked: tuple[int, ...] = (1, 1)
    layouts: Layouts = UNPLACED
    joins_batch: bool = False

    @property
    def unpinned(self) -> str | None:
        return unpinned(self.implementation)

    @property
    def is_stochastic(self) -> bool:
        return self.recipe.stochastic_gradients and self.recipe.gradients is not None

    @property
    def keeps_rows(self) -> bool:
        """Whether a ragged wgrad takes both of its operands as they are, with no group padded."""
        formats = self.recipe.gradients, self.format(Side.LHS, saved=True)
        return formats == (None, None) and self.constant is None and not self.recipe.hadamard

    def k_axis(self, side: Side) -> int:
        return -2 if self.transposed[side] else -1

    def rows_axis(self, side: Side) -> int:
        return -1 if self.transposed[side] else -2

    def layout(self, side: Side) -> Layout:
        """That of a side as it came."""
        return self.layouts[side].swapped_if(self.k_axis(side))

    def format(self, side: Side, saved: bool = False) -> Format | None:
        """That of a side in the forward product, or as it is `saved` for the other's gradient."""
        return None if side is self.constant else operand_formats(self.recipe, saved)[side]

    def spec(self, rounding: Rounding, axis: int, stacked: int = 1) -> QuantizeSpec:
        format, hadamard, sharing = rounding
        assert format is not None
        floor_scales = is_mx(format) and self.recipe.scale_rounding == "floor"
        return QuantizeSpec(format, axis, floor_scales, hadamard, stacked, sharing)

    def is_weight(self, side: Side) -> bool:
        return side.name.lower() == self.recipe.weight_side

    def sharing(self, x: jax.Array, groups: Groups | None, square: bool) -> Sharing:
        """That of an operand made from x. The weight and the saved copies are `square`."""
        recipe = self.recipe
        formats = {recipe.gradients, *operand_formats(recipe), *operand_formats(recipe, saved=True)}
        rounds_plainly = not (
            recipe.hadamard or recipe.stochastic_gradients or recipe.scale_rounding == "floor"
        )
        if not (formats == {_SHARED_FORMAT} and rounds_plainly and self.constant is None):
            return Sharing.NONE
        if self.tolerance is Tolerance.HIGHEST or x.dtype == np.float16:
            return Sharing.NONE
        devices = free_devices(explicit.mesh_of(x))
        if groups is not None and (devices > 1 or groups.segments > 1):
            return Sharing.NONE
        # A shard's tiles must still be tiles once it is gathered.
        unit = _SHARED_TILE * devices
        if devices > 1 and not all(isinstance(n, int) and n % unit == 0 for n in x.shape[-2:]):
            return Sharing.NONE
        return Sharing.TILES if square else Sharing.RUNS

    def hadamards(self, side: Side) -> tuple[Hadamard | None, Hadamard | None]:
        """For a side's gradient, the transforms of the other operand and of dy."""
        recipe = self.recipe
        if not (recipe.hadamard and self.is_weight(side) and self.constant is None):
            return None, None
        size = hadamard_size(recipe)
        return Hadamard(size, 4), Hadamard(size, size // 4)

    def tolerance_of(self, first: Format | None, second: Format | None) -> Tolerance:
        """The contract's row for a product of two formats."""
        lhs, rhs = (None if format is None else format.scale for format in (first, second))
        return Tolerance.of(lhs, rhs, self.tolerance is Tolerance.HIGHEST)

    def or_xla(
        self, implementation: str | Pin | None, groups: Groups | None, *formats: Format | None
    ) -> str | Pin | None:
        """A dense product of two unquantized operands is left to XLA."""
        is_plain = self.constant is None and all(format is None for format in formats)
        return planner.XLA if is_plain and groups is None else implementation

    def operands_along(
        self,
        x: jax.Array,
        roundings: Roundings,
        layout: Layout,
        groups: Groups | None,
        seeds: jax.Array | None = None,
        stacked: Mapping[int, int] | None = None,
    ) -> dict[int, Operand]:
        """For each axis in `roundings`, x as the operand whose K it is. `groups` hold its rows."""
        operands: dict[int, Operand] = {}
        specs: dict[Format | None, list[QuantizeSpec]] = {}  # Those that one read can serve.
        for axis, rounding in roundings.items():
            if (format := rounding.format) is None:
                operands[axis] = _unquantized(
                    x, axis, rounding.hadamard, None if self.keeps_rows else groups
                )
            else:
                own = specs.setdefault(None if has_local_scales(format) else format, [])
                own.append(self.spec(rounding, axis, (stacked or {}).get(axis, 1)))
        for own in specs.values():
            joins_batch = self.joins_batch and x.shape[0] != 1
            operands |= quantize_both_axes(
                x, own, seeds, self.unpinned, layout, groups, joins_batch
            )
        return operands

    def hidden_along(
        self, hidden: Computed, roundings: Roundings, layout: Layout, groups: Groups | None
    ) -> list[dict[int, Operand]] | None:
        """The same for each of `hidden.values()`, unless no quantizer can compute those itself."""
        specs = [self.spec(own, axis) for axis, own in roundings.items() if own.format is not None]
        is_whole = 0 < len(specs) == len(roundings) and not self.joins_batch
        if not (is_whole and quantize_hidden.can_fuse(hidden, specs, groups)):
            return None
        return quantize_hidden.bind_quantize_hidden(hidden, specs, self.unpinned, layout, groups)


def _unquantized(
    x: jax.Array, axis: int, hadamard: Hadamard | None, groups: Groups | None
) -> Operand:
    if groups is not None and axis == -2:
        x = gather.pad_groups(groups, x[0])[None]
    if hadamard is not None:
        x = hadamard.apply(x, axis)
    return Operand(x if axis == -1 else x.mT)


def longest_block(recipe: Recipe) -> int:
    """A length that every block and Hadamard group of a recipe divides."""
    formats = recipe.activations, recipe.weights, recipe.gradients, recipe.saved_activations
    lengths = (format.block[1] or 1 for format in formats if format is not None)
    return max((16 if recipe.hadamard else 1, *lengths))
