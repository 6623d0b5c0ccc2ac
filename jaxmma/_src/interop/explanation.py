"""The table that `autocast(fn).explain` returns."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from jaxmma._src.core import tables
from jaxmma._src.interop.tracing import Analysis, Leaf
from jaxmma._src.interop.uses import Use

_HEADINGS = ("weight", "shape", "M x K x N", "input x weight", "kernel", "note")


class Row(NamedTuple):
    """One use of a weight. A cell that does not apply is empty."""

    weight: str
    shape: str
    product: str
    formats: str
    kernel: str
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `autocast` does with each product, as text or as HTML."""

    rows: tuple[Row, ...]

    @staticmethod
    def of(analysis: Analysis) -> Explanation:
        multiplied = {use.leaf for use in analysis.uses if use.shape}
        counts: collections.Counter[Row] = collections.Counter()
        for use in analysis.uses:
            leaf = None if use.leaf is None else analysis.leaves[use.leaf]
            # Other uses of floats are of interest only for a matrix that reaches no product.
            if use.shape or (
                leaf and (leaf.format or (len(leaf.shape) > 1 and use.leaf not in multiplied))
            ):
                counts[_row(use, leaf)] += 1
        rows = (
            row._replace(note=f"{row.note} ({count} times)".strip()) if count > 1 else row
            for row, count in counts.items()
        )
        return Explanation(tuple(rows))

    def __repr__(self) -> str:
        return tables.as_text([_HEADINGS, *self.rows])

    def _repr_html_(self) -> str:
        return tables.as_html([_HEADINGS, *self.rows])


def _row(use: Use, leaf: Leaf | None) -> Row:
    is_packed = leaf is not None and leaf.format is not None
    if use.formats:
        note = use.layer
    elif use.operation == "gather rows":
        note = "a gather decodes only its rows"
    elif is_packed:
        note = f"decoded for {use.operation}" + (f": {use.reason}" if use.reason else "")
    else:
        note = f"left: {use.reason}" if use.shape else f"left: it goes to {use.operation}"
    return Row(
        leaf.path if leaf else "",
        str(list(leaf.shape)) if leaf else "",
        " x ".join(map(str, use.shape or ())),
        " x ".join(use.formats) if use.formats else (leaf and leaf.format) or "",
        use.kernel or "",
        note,
    )


def nothing_selected(analysis: Analysis, filter: object) -> ValueError:
    """The error for a filter that takes no product, with the start of the table."""
    rows = Explanation.of(analysis).rows
    subject = "the default filter" if filter is None else f"filter={filter!r}"
    if not any(use.shape and use.leaf is not None for use in analysis.uses):
        fix = (
            "No product reads a leaf of the parameters. Pass them to fn as an argument, which for "
            "autocast is the one that weights= numbers"
        )
    elif filter is None:
        fix = "To take smaller weights, pass a filter; filter='' takes them all"
    else:
        fix = "A regular expression is searched for in each weight's dotted path"
    table = f"\n{Explanation(rows[:12])}" if rows else ""
    return ValueError(f"{subject} selects nothing; expected at least one weight. {fix}.{table}")
