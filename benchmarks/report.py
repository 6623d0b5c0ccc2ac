"""Writes the tables and the chart of docs/speed.md, and the table of docs/cpu.md, from the results.

For each card, suite and shape, the newest run that has it counts.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, results, tables
from benchmarks.results import Race, Run

_PAGE = Path(__file__).parents[1] / "docs" / "speed.md"


def _newest(runs: Sequence[Run], suite: str, card: str) -> list[tuple[Run, Race]]:
    by_shape = {
        race.shape: (run, race)
        for run in sorted(runs, key=lambda run: run.started)
        for race in run.races
        if (race.suite, run.card) == (suite, card)
    }
    return list(by_shape.values())


def _provenance(run: Run) -> str:
    software = ", ".join(f"{name} {version}" for name, version in run.software.items())
    return f"Measured on {run.started[:10]} by `{run.command}`, with {software}."


def _replace(page: str, marker: str, text: str) -> str:
    begin, end = f"<!-- begin {marker} -->", f"<!-- end {marker} -->"
    block = "\n\n".join(filter(None, (begin, text, end)))
    page, count = re.subn(f"{begin}.*?{end}", lambda _: block, page, flags=re.DOTALL)
    if count != 1:
        sys.exit(f"the page needs one {begin} followed by {end}; it has {count}")
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="the JSON's folder")
    parser.add_argument("--page", type=Path, default=_PAGE, help="the Markdown file to update")
    options = parser.parse_args()
    runs = [results.load(path) for path in sorted(options.results.glob("*.json"))]
    if not runs:
        sys.exit(f"{options.results} holds no results; run python -m benchmarks first")

    page = options.page.read_text()
    races = {}
    for suite, table in tables.TABLES.items():
        parts = []
        for card in sorted({run.card for run in runs}):
            if newest := _newest(runs, suite, card):
                races[suite, card] = [race for _, race in newest]
                parts.append(f"**{card}.** {table(races[suite, card])}")
                parts += dict.fromkeys(_provenance(run) for run, _ in newest)
        if suite != "cpu":
            page = _replace(page, suite, "\n\n".join(parts))
        elif parts:
            cpu_page = options.page.with_name("cpu.md")
            cpu_page.write_text(_replace(cpu_page.read_text(), suite, "\n\n".join(parts)))
            print(f"Updated {cpu_page}")
    image = options.page.with_suffix(".svg")
    link = f"![Speed-ups over bfloat16]({image.name})" if chart.draw(races, image) else ""
    options.page.write_text(_replace(page, "chart", link))
    print(f"Updated {options.page}")


if __name__ == "__main__":
    main()
