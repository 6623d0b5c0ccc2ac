"""Compiles one layer in each layout, and writes the bytes that it communicates into a page.

Run as `python -m benchmarks.communication`. It needs no GPU, and runs nothing.
"""

import argparse
import functools
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P

import jaxmma
from benchmarks.collectives import collectives

BATCH, SEQUENCE, FEATURES = 8, 1024, 4096
RECIPES = ("mxfp8", "fp8", "nvfp4")
WEIGHTS = ("mxfp8", "mxfp4", "nvfp4")
_TABLES = re.compile(r"(?<=<!-- communication -->\n).*(?=<!-- end -->)", re.DOTALL)


class Layout(NamedTuple):
    """The specs of x [batch, sequence, K], w [K, N] and their product."""

    mesh: tuple[int, int]  # The sizes of "data" and "model".
    x: P
    w: P
    y: P


LAYOUTS = {
    "data parallel": Layout((8, 1), P("data"), P(), P("data")),
    "FSDP": Layout((8, 1), P("data"), P("data"), P("data")),
    "column parallel": Layout((1, 8), P(), P(None, "model"), P(None, None, "model")),
    "row parallel": Layout((1, 8), P(None, None, "model"), P("model"), P()),
    "sequence to column": Layout(
        (1, 8), P(None, "model"), P(None, "model"), P(None, None, "model")
    ),
    "row to sequence": Layout((1, 8), P(None, None, "model"), P("model"), P(None, "model")),
    "FSDP and column, 4 x 2": Layout(
        (4, 2), P("data"), P("data", "model"), P("data", None, "model")
    ),
}


def _sent(function: Callable[..., Any], *args: Any) -> str:
    """Read just after partitioning, since XLA's CPU compiler then widens bfloat16 collectives."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        jax.jit(function).lower(*args).compile(options)
        (dump,) = pathlib.Path(folder).glob("*after_spmd-partitioning*")
        found = collectives(dump.read_text())
    gathered = sum(each.sent for each in found if each.kind == "all-gather")
    summed = sum(each.sent for each in found) - gathered
    return f"{gathered / 2**20:.1f} + {summed / 2**20:.1f}"


def _arrays(layout: Layout) -> list[jax.ShapeDtypeStruct]:
    shapes = (BATCH, SEQUENCE, FEATURES), (FEATURES, FEATURES), (BATCH, SEQUENCE, FEATURES)
    return [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=spec)
        for shape, spec in zip(shapes, layout[1:], strict=True)
    ]


def _training(layout: Layout, recipe: str | None) -> str:
    layer = functools.partial(jaxmma.scaled_dot, recipe=recipe, out_sharding=layout.y)

    def step(x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
        y, pull_back = jax.vjp(layer, x, w)
        return y, pull_back(dy)

    return _sent(step, *_arrays(layout))


def _inference(layout: Layout, format: str | None) -> str:
    x, w, _ = _arrays(layout)
    if format is not None:
        w = jax.eval_shape(lambda w: jaxmma.quantize(w, format, axis=0), w)
    return _sent(lambda x, w: jaxmma.scaled_dot(x, w, out_sharding=layout.y), x, w)


def _table(title: str, names: tuple[str, ...], cell: Callable[[Layout, Any], str]) -> str:
    rows = [[title, "bfloat16", *names], ["---"] * (2 + len(names))]
    for name, layout in LAYOUTS.items():
        with jax.set_mesh(jax.make_mesh(layout.mesh, ("data", "model"))):
            rows.append([name, *(cell(layout, each) for each in (None, *names))])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=pathlib.Path, default=pathlib.Path("docs/sharding.md"))
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_compilation_cache", False)

    training = _table("forward and backward, by recipe", RECIPES, _training)
    tables = f"{training}\n{_table('forward, by stored weights', WEIGHTS, _inference)}"
    print(tables)
    page = options.page.read_text(encoding="utf-8")
    updated, count = _TABLES.subn(tables, page)
    if count != 1:
        raise SystemExit(f"{options.page} has no place for the tables")
    if not options.check:
        options.page.write_text(updated, encoding="utf-8")
    elif updated != page:
        raise SystemExit(f"{options.page} differs from the tables above")


if __name__ == "__main__":
    main()
