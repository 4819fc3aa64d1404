"""Tables and notes, as text and as HTML."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_WIDTH = 110


class DisplayTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alignment: str  # for each column, "<" or ">"

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        cells = (zip(line, self.alignment, widths, strict=True) for line in lines)
        return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in cells)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if side == "<" else "right" for side in self.alignment)
            pairs = zip(cells, sides, strict=True)
            return "".join(f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>' for cell, side in pairs)

        rows = row("th", self.header), *(row("td", cells) for cells in self.rows)
        return "<table>" + "".join(f"<tr>{each}</tr>" for each in rows) + "</table>"

    def without(self, *names: str) -> "DisplayTable":
        kept = [place for place, name in enumerate(self.header) if name not in names]
        header, *rows = ([line[place] for place in kept] for line in (self.header, *self.rows))
        return DisplayTable(header, rows, "".join(self.alignment[place] for place in kept))


class Code(NamedTuple):
    lines: Sequence[str]

    def text(self) -> str:
        return "\n".join(f"    {line}" for line in self.lines)

    def html(self) -> str:
        return "<pre>" + html.escape("\n".join(self.lines), quote=False) + "</pre>"


Part = DisplayTable | Code | str


class Page:
    """Shows itself in a terminal and in a notebook."""

    def _parts(self) -> Iterable[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(
            textwrap.fill(part, _WIDTH) if isinstance(part, str) else part.text() for part in self._parts()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.html() for part in self._parts()
        )
