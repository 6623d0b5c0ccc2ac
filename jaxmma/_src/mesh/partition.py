"""How a primitive's work divides among devices, and its lowering on an Explicit mesh."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxmma._src.mesh.layout import Layout, Split, fitted, names, shards, spec_of, unused

Factor = int | str  # Names axes that are split alike, as a letter does in `einsum`.
Factors = tuple[Factor | None, ...]  # One for each axis of an array. None is never split.
Splits = dict[Factor | None, Split]


def whole_blocks(size: int, block: int | None) -> int:
    """A number that the shards of an axis must divide, lest one of them cut a block."""
    return size if block is None else size // block if size % block == 0 else 1


@dataclasses.dataclass(frozen=True)
class Partition:
    """One call of a primitive, as independent pieces of work.

    Attributes:
      args: The factors of each argument.
      results: Likewise.
      sizes: For each factor, numbers that its count of shards must divide.
      leaders: The arrays whose layouts decide the splits, as indices into `args + results`.
        A primitive's `layouts` parameter describes the first of them.
      run: Computes a device's results from `choose`'s splits and its shards of the arguments.
      exclusive: The indices of arguments that no other call is meant to read.
    """

    args: Sequence[Factors]
    results: Sequence[Factors]
    sizes: Mapping[Factor, Sequence[int]]
    leaders: Sequence[int]
    run: Callable[..., Sequence[jax.Array]]
    exclusive: Sequence[int] = dataclasses.field(default=(), kw_only=True)

    def choose(self, wishes: Sequence[Splits]) -> tuple[Splits, Splits]:
        """The splits of the arguments and the results, given those that the leaders have."""
        splits = self.extended(dict.fromkeys((None, *self.sizes), ()), *wishes)
        return splits, splits

    def extended(self, splits: Splits, *wishes: Splits) -> Splits:
        """Splits each factor further, as far as a wish continues what it has."""
        splits = dict(splits)
        for factor, wish in (item for each in wishes for item in each.items()):
            have = splits[factor]
            if factor is not None and wish[: len(have)] == have:
                more = unused(wish[len(have) :], splits.values())
                splits[factor] = fitted(have + more, *self.sizes[factor])
        return splits

    def wishes(self, layouts: Sequence[Layout]) -> list[Splits]:
        factors = [(*self.args, *self.results)[index] for index in self.leaders]
        return [
            {f: tuple(a for a in layout[i] if a.size > 1) for i, f in enumerate(own, -len(own))}
            for own, layout in zip(factors, layouts, strict=False)
        ]

    def cuts_a_block(self, layouts: Sequence[Layout]) -> bool:
        """Whether the work cannot be divided as the first leaders are."""
        return any(
            factor is not None and fitted(split, *self.sizes[factor]) != split
            for wish in self.wishes(layouts)
            for factor, split in wish.items()
        )


def in_shard_map(partition: Partition, layouts: Sequence[Layout], *args: jax.Array) -> Any:
    before, after = partition.choose(partition.wishes(layouts))
    mesh = jax.sharding.get_abstract_mesh()
    if math.prod(mesh.shape[name] for name in mesh.auto_axes) > shards(layouts[0].explicit):
        after = before  # Before it scatters a sum, XLA would gather it along the Auto axes.
    return jax.shard_map(
        lambda *args: tuple(partition.run(before, after, *args)),
        in_specs=tuple(spec_of(before[f] for f in own) for own in partition.args),
        out_specs=tuple(spec_of(after[f] for f in own) for own in partition.results),
        axis_names=set(names(layouts[0].explicit)),
        check_vma=False,
    )(*args)
