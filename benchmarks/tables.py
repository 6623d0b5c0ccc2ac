"""Summaries of races, as Markdown tables that also read well in a terminal."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmarks import conversions, cpu, models, ragged, serving, suites, training
from benchmarks.harness import DISPATCH_BOUND, Timing
from benchmarks.peers import CUBLASLT, HUMMING
from benchmarks.products import BASELINE
from benchmarks.results import Race


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def names(races: Iterable[Race]) -> list[str]:
    """Every contender, in order of appearance."""
    return list(dict.fromkeys(timing.name for race in races for timing in race.timings))


def mean_speedup(races: Sequence[Race], name: str, over: str = BASELINE) -> float | None:
    return _geometric_mean([race.speedup(name, over) for race in races])


def token_counts(races: Iterable[Race]) -> list[int]:
    return sorted({race.shape[0] for race in races})


def weight_shapes(races: Iterable[Race]) -> list[tuple[int, ...]]:
    return list(dict.fromkeys(race.shape[1:] for race in races))


def serving_speedup(races: Sequence[Race], name: str, tokens: int) -> float | None:
    """The geometric mean over the suite's weights, unless one of them is missing."""
    at_count = [race for race in races if race.shape[0] == tokens]
    return mean_speedup(at_count, name) if len(at_count) == len(weight_shapes(races)) else None


def curve(races: Sequence[Race], name: str, weights: tuple[int, ...]) -> dict[int, Timing]:
    """A contender's timings on one shape of weights, by rising token count."""
    ordered = sorted(races, key=lambda race: race.shape)
    return {r.shape[0]: t for r in ordered if r.shape[1:] == weights and (t := r.find(name))}


def label(name: str) -> str:
    """A serving contender's name, with its bits in front."""
    own = name.removeprefix(f"{HUMMING} ")
    row = next((row for row in serving.ROWS.values() if row.name == own), None)
    return name if row is None else f"{row.bits}: {name}"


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
    return markdown(caption, header, rows)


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
    return markdown(caption, header, rows)


def serving_times(races: Sequence[Race]) -> str:
    by_shape, weights = {race.shape: race for race in races}, weight_shapes(races)
    rows = []
    for name, m in itertools.product(names(races), token_counts(races)):
        columns = [by_shape.get((m, *weight)) for weight in weights]
        cells = [_product_cell(race, name, lambda t: f"{t.microseconds:.1f}") for race in columns]
        if any(cells):
            present = [race for race in columns if race]
            kernels, spread = _kernels(present, name), _widest_spread(present, name)
            rows.append([label(name), str(m), kernels, *cells, spread])
    header = ["case", "tokens", "kernel", *map(shape_name, weights), "spread"]
    return markdown("Microseconds (speed-up over bfloat16) for N x K.", header, rows)


def serving_means(races: Sequence[Race]) -> str:
    tokens = token_counts(races)
    rows = [
        [label(name), *(_ratio(serving_speedup(races, name, m)) for m in tokens)]
        for name in names(races)
        if name != BASELINE
    ]
    weights = ", ".join(map(shape_name, weight_shapes(races)))
    caption = f"Speed-up over bfloat16 by token count: the geometric mean for N x K of {weights}."
    return markdown(caption, ["case", *map(str, tokens)], rows)


def serving_cases(races: Sequence[Race]) -> str:
    """The means, and then the times, which a page folds away."""
    times = f"<details><summary>Times and kernels</summary>\n\n{serving_times(races)}\n\n</details>"
    return f"{serving_means(races)}\n\n{times}"


def worst_cliff(times: dict[int, Timing]) -> tuple[float, int, int]:
    """The largest ratio of a token count's time to a larger count's, and those two counts."""
    return max(
        (times[few].microseconds / times[many].microseconds, few, many)
        for few, many in itertools.combinations(sorted(times), 2)
    )


def sweep(races: Sequence[Race]) -> str:
    rows, cliffs = [], []
    for name, weights in itertools.product(names(races), weight_shapes(races)):
        if name == BASELINE or len(times := curve(races, name, weights)) < 2:
            continue
        ratio, few, many = worst_cliff(times)
        where = f"{label(name)}, on {shape_name(weights)}"
        cliffs.append((ratio, f"{few} tokens take {ratio - 1:.0%} longer than {many} ({where})"))
        sides = (f"{m}: {times[m].microseconds:.1f}, {times[m].kernel}" for m in (few, many))
        rows.append([label(name), shape_name(weights), *sides, _ratio(ratio)])
    if not cliffs:
        return serving_times(races)
    tokens, (ratio, worst) = token_counts(races), max(cliffs)
    caption = f"Of {len(tokens)} token counts from {tokens[0]} to {tokens[-1]}, "
    caption += f"the worst cliff: {worst}." if ratio > 1 else "none takes longer than a larger one."
    caption += " Each case's worst pair, as tokens: microseconds, kernel."
    return markdown(caption, ["case", "N x K", "fewer tokens", "more tokens", "ratio"], rows)


def train(races: Sequence[Race]) -> str:
    rows = [
        [
            f"{'layer' if len(race.shape) == 3 else 'step'} {shape_name(race.shape)}",
            timing.name,
            timing.kernel or "",
            _product_cell(race, timing.name, lambda t: f"{t.microseconds / 1e3:.2f}"),
            _widest_spread([race], timing.name),
            _peak_gib(timing),
        ]
        for race in races
        for timing in race.timings
    ]
    caption = (
        "Milliseconds (speed-up over bfloat16), all quantizing included, for a layer's output and "
        f"two gradients (M x N x K), and for a step of {training.BLOCKS} transformer blocks with "
        "Adam (tokens x width)."
    )
    return markdown(caption, ["case", "recipe", "kernel", "time", "spread", "peak GiB"], rows)


def best_baseline(race: Race) -> str:
    """Of whole layers, the faster of those with joined and with separate weights."""
    found = [timing for row in models.BASELINES if (timing := race.find(row.name))]
    return min(found, key=lambda timing: timing.microseconds).name if found else BASELINE


def _layer_name(widths: tuple[int, ...]) -> str:
    known: dict[tuple[int, ...], str] = {suites.MODEL_8B: "8B", suites.MODEL_1B: "1B"}
    return f"{known.get(widths, shape_name(widths))} layer"


def _layer_speedups(
    races: Sequence[Race], unit: str, figure: Callable[[Timing], str]
) -> list[list[str]]:
    """The baseline's row, then one for each other contender, with a column for each race."""

    def speedup(race: Race, name: str) -> str:
        return _cell(race, name, lambda _: _ratio(race.speedup(name, best_baseline(race))), "")

    baselines = [row.name for row in models.BASELINES]
    rows = [[f"{BASELINE}, {unit}", *(_cell(r, best_baseline(r), figure, "") for r in races)]]
    return rows + [
        [name, *(speedup(race, name) for race in races)]
        for name in names(races)
        if name not in baselines
    ]


def served_layers(races: Sequence[Race]) -> str:
    parts = []
    for widths in weight_shapes(races):
        own = sorted((r for r in races if r.shape[1:] == widths), key=lambda race: race.shape)
        rows = _layer_speedups(own, "microseconds", lambda t: f"{t.microseconds:.0f}")
        caption = f"Serving the {_layer_name(widths)}: speed-up over bfloat16 by token count."
        parts.append(markdown(caption, ["case", *(str(race.shape[0]) for race in own)], rows))
    return "\n\n".join(parts)


def trained_layers(races: Sequence[Race]) -> str:
    header = ["recipe", *(f"{_layer_name(r.shape[1:])}, {r.shape[0]} tokens" for r in races)]
    rows = _layer_speedups(races, "milliseconds", lambda t: f"{t.microseconds / 1e3:.2f}")
    return markdown("Training, forward and backward: speed-up over bfloat16.", header, rows)


def _with_layer_times(speedups: Callable[[Sequence[Race]], str], races: Sequence[Race]) -> str:
    rows = [
        [
            shape_name(race.shape),
            timing.name,
            _cell(race, timing.name, lambda t: f"{t.microseconds:.1f}", ""),
            _widest_spread([race], timing.name),
            _peak_gib(timing),
        ]
        for race in sorted(races, key=lambda race: race.shape[0])
        for timing in race.timings
    ]
    header = ["tokens x width x hidden", "case", "time", "spread", "peak GiB"]
    if not any(row[-1] for row in rows):
        header, *rows = (row[:-1] for row in (header, *rows))
    times = markdown("Microseconds for one layer.", header, rows)
    return f"{speedups(races)}\n\n<details><summary>Times</summary>\n\n{times}\n\n</details>"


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
    return markdown(caption, ["G x M x N x K", "case", "kernel", "even", "skewed", "spread"], rows)


def mixtures(races: Sequence[Race]) -> str:
    rows = [
        [
            shape_name(race.shape),
            timing.name,
            timing.kernel or "",
            _cell(
                race,
                timing.name,
                lambda t: f"{t.microseconds:.1f}",
                _ratio(race.speedup(timing.name, best_baseline(race))),
            ),
            _widest_spread([race], timing.name),
            _peak_gib(timing),
        ]
        for race in races
        for timing in race.timings
    ]
    caption = (
        "Microseconds (speed-up over the faster evenly split bfloat16 layer) for tokens x experts "
        "x top-k x width x hidden. A case with a peak is a forward and a backward pass."
    )
    return markdown(caption, ["shape", "case", "kernels", "time", "spread", "peak GiB"], rows)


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
    return markdown("Products of M x N x K, and quantizing a bfloat16 matrix.", header, rows)


def _milliseconds(race: Race, name: str) -> str:
    timing = race.find(name)
    return f"{timing.microseconds / 1e3:.2f}" if timing else "failed"


TABLES: dict[str, Callable[[Sequence[Race]], str]] = {
    "models": functools.partial(_with_layer_times, served_layers),
    "models-train": functools.partial(_with_layer_times, trained_layers),
    "dense": dense,
    "long-k": dense,
    "quantize": quantize,
    "train": train,
    "ragged": ragged_cases,
    "ragged-train": ragged_cases,
    **dict.fromkeys(("moe", "moe-train", "moe-pallas"), mixtures),
    "serving": serving_cases,
    "sweep": sweep,
    "widths": serving_cases,
    "weights": serving_cases,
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


def _peak_gib(timing: Timing) -> str:
    return f"{timing.peak_bytes / 2**30:.2f}" if timing.peak_bytes else ""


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


def markdown(caption: str, header: list[str], rows: list[list[str]]) -> str:
    if any("!" in cell for row in rows for cell in row):
        caption += " A ! marks a figure that the host's dispatch may have limited."
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in (header, ["-" * width for width in widths], *rows)
    ]
    return "\n".join([caption, "", *lines])
