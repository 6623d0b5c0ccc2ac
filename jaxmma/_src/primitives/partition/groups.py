"""How the groups of a ragged product divide among devices that split its rows."""

import dataclasses

import jax
from jax import lax

from jaxmma._src.core.groups import Groups
from jaxmma._src.mesh.layout import Split, names, shards
from jaxmma._src.mesh.partition import Factor, Factors


def size_factors(groups: Groups, rows: Factor) -> Factors:
    return (None,) if groups.is_sorted else (rows, None)


def row_sizes(groups: Groups, padded: bool) -> list[int]:
    """What the shards of the rows must divide. Sorted rows can be cut anywhere, until padded."""
    return [groups.rows if groups.is_sorted and not padded else groups.segments]


def share(groups: Groups, split: Split) -> Groups:
    """Those of a device's rows, from the whole's with that device's shard of the sizes."""
    if not split:
        return groups
    count = shards(split)
    rows, segments = (
        groups.rows // count,
        1 if groups.segments % count else groups.segments // count,
    )
    if groups.is_sorted:
        return groups.window(lax.axis_index(names(split)) * rows, rows, segments)
    sizes: jax.Array = groups.sizes[0] if segments == 1 else groups.sizes
    return dataclasses.replace(groups, sizes=sizes, rows=rows, segments=segments)
