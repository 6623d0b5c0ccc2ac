"""A table of strings, for a terminal or for a notebook. Its first row is the headings."""

import html
from collections.abc import Container, Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows, flush_right: Container[str] = ()) -> str:
    """`flush_right` has the headings of the columns that are aligned so."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if heading in flush_right else str.ljust for heading in rows[0]]

    def line(row: Sequence[str]) -> str:
        cells = (pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True))
        return "  ".join(cells).rstrip()

    return "\n".join(map(line, rows))


def as_html(rows: Rows, flush_right: Container[str] = (), caption: str = "") -> str:
    sides = ["right" if heading in flush_right else "left" for heading in rows[0]]

    def line(row: Sequence[str], tag: str) -> str:
        cells = (
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    title = caption and f"<caption>{html.escape(caption)}</caption>"
    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table>{title}<thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
