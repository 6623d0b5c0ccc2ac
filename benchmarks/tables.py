"""Summaries of races, as Markdown tables that also read well in a terminal."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmarks import conversions, cpu, ragged, suites, training
from benchmarks.harness import DISPATCH_BOUND, Timing
from benchmarks.peers import CUBLASLT
from benchmarks.products import BASELINE, scanned_name
from benchmarks.results import Race


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def names(races: Iterable[Race]) -> list[str]:
    """Every contender, in order of appearance."""
    return list(dict.fromkeys(timing.name for race in races for timing in race.timings))


def mean_speedup(races: Sequence[Race], name: str, over: str = BASELINE) -> float | None:
    return _geometric_mean([race.speedup(name, over) for race in races])


def averaged_decode_races(races: Sequence[Race], tokens: int) -> list[Race]:
    extra = suites.EXTRA_DECODE_SHAPES
    return [race for race in races if race.shape[0] == tokens and race.shape[1:] not in extra]


def dense(races: Sequence[Race]) -> str:
    peers = [name for name in (BASELINE, CUBLASLT) if name in names(races)]
    rows = [
        [
            name,
            _kernels(races, name),
            *(_product_cell(race, name, lambda t: f"{t.tflops:.0f}") for race in races),
            _widest_spread(races, name),
            *(_ratio(mean_speedup(races, name, peer)) for peer in peers),
        ]
        for name in names(races)
    ]
    header = ["operands", "kernel", *(shape_name(race.shape) for race in races), "spread"]
    header += [f"mean over {peer.split()[0]}" for peer in peers]
    caption = "TFLOP/s (speed-up over bfloat16) for M x N x K, and the speed-ups' geometric means."
    return _table(caption, header, rows)


def quantize(races: Sequence[Race]) -> str:
    return "\n\n".join(map(_quantize, races))


def _quantize(race: Race) -> str:
    copies = [t for t in race.timings if t.name.startswith(conversions.COPY) and not t.failure]
    bandwidth = max((timing.gbps for timing in copies), default=None)
    columns = [(verb, axis) for verb in ("quantize", "dequantize") for axis in suites.AXES]
    rows = []
    for format in suites.QUANTIZE_FORMATS:
        row = [conversions.name(verb, format, axis) for verb, axis in columns]
        shares = [t.gbps / bandwidth if t and bandwidth else None for t in map(race.find, row)]
        cells = [
            _cell(race, name, lambda t: f"{t.gbps:.0f}", _percent(share))
            for name, share in zip(row, shares, strict=True)
        ]
        if any(cells):
            spread = _widest_spread([race], *row)
            rows.append([format, *cells, spread, _percent(_geometric_mean(shares))])
    header = ["format", *(f"{verb}, axis {axis}" for verb, axis in columns), "spread", "mean"]
    copy = f"a copy's {bandwidth:.0f} GB/s" if bandwidth else "a copy, which failed"
    caption = (
        f"GB/s (share of {copy}) for {shape_name(race.shape)} bfloat16, "
        "and the shares' geometric mean."
    )
    return _table(caption, header, rows)


def decode(races: Sequence[Race]) -> str:
    by_shape = {race.shape: race for race in races}
    weights = list(dict.fromkeys(race.shape[1:] for race in races))
    rows = []
    for m in sorted({race.shape[0] for race in races}):
        columns = [by_shape.get((m, *weight)) for weight in weights]
        present = [race for race in columns if race]
        for name in names(present):
            cells = [
                _product_cell(race, name, lambda t: f"{t.microseconds:.1f}") for race in columns
            ]
            mean = _ratio(mean_speedup(averaged_decode_races(races, m), name))
            kernels, spread = _kernels(present, name), _widest_spread(present, name)
            rows.append([str(m), name, kernels, *cells, spread, mean])
    averaged = [shape_name(w) for w in weights if w not in suites.EXTRA_DECODE_SHAPES]
    caption = "Microseconds (speed-up over bfloat16) for N x K"
    caption += f", and the geometric mean of {' and '.join(averaged)}." if averaged else "."
    for unroll, how in ((False, "`lax.scan`"), (True, "`lax.scan(..., unroll=True)`")):
        scanned = scanned_name(suites.SCAN_FORMAT, unroll)
        if shares := [
            f"{_percent(share)} ({shape_name(race.shape)})"
            for race in races
            if (share := race.speedup(scanned, suites.SCAN_FORMAT))
        ]:
            caption += f" Stacked weights under {how} reach {' and '.join(shares)}"
            caption += " of the speed of separate calls."
    header = ["M", "weights", "kernel", *map(shape_name, weights), "spread", "mean"]
    return _table(caption, header, rows)


def train(races: Sequence[Race]) -> str:
    rows = [
        [
            f"{'layer' if len(race.shape) == 3 else 'step'} {shape_name(race.shape)}",
            timing.name,
            timing.kernel or "",
            _product_cell(race, timing.name, lambda t: f"{t.microseconds / 1e3:.2f}"),
            _widest_spread([race], timing.name),
            f"{timing.peak_bytes / 2**30:.2f}" if timing.peak_bytes else "",
        ]
        for race in races
        for timing in race.timings
    ]
    caption = (
        "Milliseconds (speed-up over bfloat16), all quantizing included, for a layer's output and "
        f"two gradients (M x N x K), and for a step of {training.BLOCKS} transformer blocks with "
        "Adam (tokens x width)."
    )
    return _table(caption, ["case", "recipe", "kernel", "time", "spread", "peak GiB"], rows)


def ragged_cases(races: Sequence[Race]) -> str:
    rows = []
    for race in races:
        entrants = names([race])
        for name in entrants:
            if name in map(ragged.skewed_name, entrants):
                continue
            both = name, ragged.skewed_name(name)
            cells = (_product_cell(race, each, lambda t: f"{t.microseconds:.0f}") for each in both)
            kernel, spread = _kernels([race], name), _widest_spread([race], *both)
            rows.append([shape_name(race.shape), name, kernel, *cells, spread])
    caption = (
        "Microseconds (speed-up over an evenly split, batched bfloat16 product). The largest "
        f"skewed group has {ragged.SKEW} times the rows of the smallest."
    )
    return _table(caption, ["G x M x N x K", "case", "kernel", "even", "skewed", "spread"], rows)


def on_cpu(races: Sequence[Race]) -> str:
    rows = []
    for race in races:
        entrants = names([race])
        for name in entrants:
            over = next((other for other in cpu.baselines(name) if other in entrants), name)
            if over == name:
                continue
            times = (_milliseconds(race, each) for each in (name, over))
            rows.append(
                [
                    shape_name(race.shape),
                    name,
                    _kernels([race], name),
                    over.removesuffix(f" {name}"),
                    *times,
                    _widest_spread([race], name, over),
                    _ratio(race.speedup(name, over)),
                ]
            )
    header = ["shape", "case", "kernel", "baseline", "ms", "baseline's ms", "spread", "speed-up"]
    return _table("Products of M x N x K, and quantizing a bfloat16 matrix.", header, rows)


def _milliseconds(race: Race, name: str) -> str:
    timing = race.find(name)
    return f"{timing.microseconds / 1e3:.2f}" if timing else "failed"


TABLES: dict[str, Callable[[Sequence[Race]], str]] = {
    "dense": dense,
    "quantize": quantize,
    "decode": decode,
    "train": train,
    "ragged": ragged_cases,
    "ragged-train": ragged_cases,
    "cpu": on_cpu,
}


def _geometric_mean(values: Sequence[float | None]) -> float | None:
    """None if any value is missing: a mean of the rest would compare unlike things."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known and len(known) == len(values) else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def _kernels(races: Sequence[Race], name: str) -> str:
    return ", ".join(dict.fromkeys(t.kernel for r in races if (t := r.find(name)) and t.kernel))


def _widest_spread(races: Sequence[Race], *wanted: str) -> str:
    spreads = (t.spread for race in races for t in map(race.find, wanted) if t)
    return _percent(max(spreads, default=None))


def _product_cell(race: Race | None, name: str, figure: Callable[[Timing], str]) -> str:
    if race is None:
        return ""
    return _cell(
        race, name, figure, "" if name == BASELINE else _ratio(race.speedup(name, BASELINE))
    )


def _cell(race: Race, name: str, figure: Callable[[Timing], str], ratio: str) -> str:
    timing = race.find(name)
    if timing is None:
        return "failed" if name in names([race]) else ""
    mark = "!" if timing.dispatch_share > DISPATCH_BOUND else ""
    return figure(timing) + mark + (f" ({ratio})" if ratio else "")


def _table(caption: str, header: list[str], rows: list[list[str]]) -> str:
    if any("!" in cell for row in rows for cell in row):
        caption += " A ! marks a figure that the host's dispatch may have limited."
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in (header, ["-" * width for width in widths], *rows)
    ]
    return "\n".join([caption, "", *lines])
