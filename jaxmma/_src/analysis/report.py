"""What `compare_formats` returns: its numbers, as text, as HTML and as a chart."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from jaxmma._src.core import tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURES = ("SNR (dB)", "flushed", "saturated", "bytes", "bits")
_WORST = "worst SNR"


@dataclasses.dataclass(frozen=True, repr=False)
class Measurement:
    """What one format does to some values. Its fields add up over arrays."""

    _size: int
    nbytes: int
    _signal: float
    _noise: float
    _flushed: int
    _saturated: int

    @property
    def snr_db(self) -> float:
        """The values' power over the error's, in decibels; infinite if there is no error."""
        if self._noise == 0:
            return math.inf
        ratio = self._signal / self._noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def flushed(self) -> float:
        """The share of the values that were not zero and became zero."""
        return self._flushed / self._size

    @property
    def saturated(self) -> float:
        """The share of the values that lay beyond their block's range and were clipped."""
        return self._saturated / self._size

    @property
    def bits(self) -> float:
        """The bits that a value takes, with scales and padding."""
        return 8 * self.nbytes / self._size

    def __repr__(self) -> str:
        return (
            f"Measurement(snr_db={self.snr_db:.2f}, flushed={self.flushed:.3g}, "
            f"saturated={self.saturated:.3g}, nbytes={self.nbytes}, bits={self.bits:.2f})"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Mapping[str, Measurement]):
    """Each format's measurement, by name.

    Attributes:
      tensors: For a tree, the report of each array that was measured, by its path.
      skipped: The paths of the tree's other leaves.
    """

    _rows: dict[str, Measurement]
    _original_nbytes: int
    tensors: dict[str, Report] = dataclasses.field(default_factory=dict)
    skipped: tuple[str, ...] = ()

    @staticmethod
    def of(tensors: dict[str, Report], skipped: tuple[str, ...]) -> Report:
        """The report of a tree, from those of its arrays."""
        reports = list(tensors.values())
        rows = {}
        for name in reports[0]:
            fields = zip(*(dataclasses.astuple(report[name]) for report in reports), strict=True)
            rows[name] = Measurement(*map(sum, fields))
        return Report(rows, sum(report._original_nbytes for report in reports), tensors, skipped)

    def __getitem__(self, format: object) -> Measurement:
        return self._rows[str(format).lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"{self._caption()}\n{tables.as_text(self._cells(), (*_FIGURES, _WORST))}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._cells(), (*_FIGURES, _WORST), self._caption())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws a bar of signal-to-noise for each format, and a dot for each array of a tree.

        Args:
          ax: The matplotlib axes to draw on, which are also the result. By default, new ones.
        """
        ax = _new_axes(len(self)) if ax is None else ax
        names = sorted(self, key=lambda name: (round(self[name].bits), self[name].snr_db))
        ratios = [self[name].snr_db for name in names]
        labels = [f"{name}, {self[name].bits:.2f} bits" for name in names]
        bars = ax.barh(labels, [r if math.isfinite(r) else 0 for r in ratios], color="#9ecae1")
        texts = ["exact" if r == math.inf else f"{r:.1f}" for r in ratios]
        for bar, text in zip(bars, texts, strict=True):
            middle = bar.get_y() + bar.get_height() / 2
            ax.annotate(text, (0, middle), (4, 0), textcoords="offset points", va="center")
        if self.tensors:
            dots = [(t[n].snr_db, y) for t in self.tensors.values() for y, n in enumerate(names)]
            ax.plot(*zip(*dots, strict=True), ".", color="#08519c", alpha=0.5)
        ax.set_xlabel(
            "signal-to-noise ratio (dB)" + ("; a dot is one array" if self.tensors else "")
        )
        ax.set_title(self._caption(), fontsize="medium")
        return ax

    def _caption(self) -> str:
        size = next(iter(self._rows.values()))._size
        caption = f"{size:,} values, now {self._original_nbytes:,} bytes"
        if self.tensors:
            caption += f" (arrays: {len(self.tensors)} measured, {len(self.skipped)} skipped)"
        return caption

    def _cells(self) -> list[list[str]]:
        cells = [["format", *_FIGURES]]
        for name, row in self._rows.items():
            shares = _percent(row.flushed), _percent(row.saturated)
            cells.append([name, f"{row.snr_db:.1f}", *shares, f"{row.nbytes:,}", f"{row.bits:.2f}"])
        if len(self.tensors) > 1:
            cells[0] += [_WORST, "in"]
            for name, line in zip(self, cells[1:], strict=True):
                ratio, path = min((t[name].snr_db, path) for path, t in self.tensors.items())
                line += [f"{ratio:.1f}", path]
        return cells


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"


def _new_axes(bars: int) -> Axes:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        error.add_note("plot needs matplotlib: pip install 'jaxmma[plot]'")
        raise
    return pyplot.figure(figsize=(7.5, 1.5 + 0.3 * bars), layout="constrained").add_subplot()
