"""Tables of text, rendered so that users' labels stay text in every format."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

_WIDTH = 78
_LABELS = 24  # the usual width of the first column
_GAP = 2
# What fits LaTeX's smallest usual page: lines, and characters of figures, of a heading and in all.
_PAGE_LINES, _PAGE_FIGURES, _PAGE_HEADING, _PAGE_WIDTH = 32, 60, 16, 76
_CHARACTER_EMS = 0.5
_NUMBER = re.compile(r"-?\d[\d.]*(e[+-]\d+)?")
# In LaTeX a long word may break after a sign, or else wherever it must.
_BREAK = re.compile(r".{0,11}?[_:,.\[(](?=..)|.{12}(?=..)")
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def number(value: float, decimals: int = 4) -> str:
    """A figure for a table, in powers of ten where decimals would hide it. NaN is blank."""
    if np.isnan(value):
        return ""
    if value == 0 or 10.0 ** (1 - decimals) <= abs(value) < 1e6:
        return f"{value + 0.0:.{decimals}f}"
    return f"{value:.{decimals - 1}e}"


class Table(SimpleTable):
    """A titled block of text cells whose first column labels the rows.

    With ``headings`` the other columns hold figures; without, each row is a name and its prose.
    A `Report` shows each of the ``sections``, which are first rows with their titles, apart.
    """

    def __init__(
        self,
        title: str,
        rows: Iterable[Sequence[str]],
        headings: Sequence[str] | None = None,
        sections: Mapping[int, str] | None = None,
    ) -> None:
        self._headed, self._sections = headings is not None, sections or {}
        cells = [*([] if headings is None else [["", *headings]]), *rows]
        super().__init__([[*map(_one_line, row)] for row in cells], title=_one_line(title))

    @classmethod
    def of(cls, table: SimpleTable) -> "Table":
        """Any of statsmodels' tables, which users may add to a summary."""
        if isinstance(table, cls):
            return table
        rows = [[str(cell.data) for cell in row] for row in table]
        headed = table[0][-1].datatype == "header"
        headings = rows[0][1:] if headed else [""] * (len(rows[0]) - 1)
        return cls(table.title or "", rows[headed:], headings)

    @classmethod
    def from_frame(cls, title: str, frame: pd.DataFrame, decimals: int = 3) -> "Table":
        """A frame of numbers, all to the same decimals."""
        rows = [
            [
                str(label),
                *("" if np.isnan(x) else f"{round(x, decimals) + 0.0:.{decimals}f}" for x in row),
            ]
            for label, row in zip(frame.index, frame.to_numpy(float), strict=True)
        ]
        return cls(title, rows, [str(column) for column in frame.columns])

    @property
    def arguments(self) -> dict[str, Any]:
        """What the constructor needs to make this table again."""
        headings = self.headings and self.headings[1:]
        return {"title": self.title, "rows": self.rows, "headings": headings}

    @property
    def _cells(self) -> list[list[str]]:
        return [[str(cell.data) for cell in row] for row in self]

    @property
    def rows(self) -> list[list[str]]:
        return self._cells[self._headed :]

    @property
    def headings(self) -> list[str] | None:
        return [str(cell.data) for cell in self[0]] if self._headed else None

    def blocks(self) -> list["Table"]:
        """Each section as a table."""
        rows, headings = self.rows, self.arguments["headings"]
        ends = pairwise([*self._sections, len(rows)])
        return [Table(self._sections[a], rows[a:b], headings) for a, b in ends] or [self]

    @property
    def widths(self) -> list[int]:
        """The least width of each column."""
        widths = [max(map(len, column)) for column in zip(*self._cells, strict=True)]
        return [widths[0], *(max(width, 7) + _GAP for width in widths[1:])]

    def as_text(self, width: int = _WIDTH, widths: Sequence[int] = (), **_: Any) -> str:
        first, *others = widths or self.widths
        if self.headings is None:
            indent = " " * (first + _GAP)
            lines = [
                _wrap(text, width, name.ljust(len(indent)), indent) for name, text in self.rows
            ]
            return "\n".join([self.title.center(width).rstrip(), "=" * width, *lines])
        first = max(first, min(_LABELS, width - sum(others)))
        width = max(width, first + sum(others))
        head, *lines = [
            (label.ljust(first) + "".join(map(str.rjust, cells, others))).rstrip()
            for label, *cells in self._cells
        ]
        return "\n".join(["=" * width, self.title, head, "-" * width, *lines])

    def as_html(self, **_: Any) -> str:
        side = "left" if self.headings is None else "right"

        def line(cells: Sequence[str], tag: str) -> str:
            label, *others = map(html.escape, cells)
            figures = "".join(f'<{tag} style="text-align:{side}">{x}</{tag}>' for x in others)
            return f'<tr><th style="text-align:left">{label}</th>{figures}</tr>'

        caption = '<caption style="caption-side:top;text-align:left;font-weight:bold">'
        head = [] if self.headings is None else [f"<thead>{line(self.headings, 'th')}</thead>"]
        return "\n".join(
            [
                '<table class="simpletable">',
                f"{caption}{html.escape(self.title)}</caption>",
                *head,
                "<tbody>",
                *(line(row, "td") for row in self.rows),
                "</tbody>",
                "</table>",
            ]
        )

    def as_latex_tabular(self, center: bool = True, **_: Any) -> str:
        """A table too long or wide for a page comes in pieces, which need no further package."""
        pieces: list[str] = []
        for rooms, layout, lines in self._latex_layouts():
            rows = [
                " & ".join(_latex(row[k], room) for k, room in rooms.items()) + r" \\"
                for row in self._cells
            ]
            if layout.startswith("p"):
                rows = [r"\raggedright " + row for row in rows]
            head, body = rows[: self._headed], np.array(rows[self._headed :], dtype=object)
            page = np.cumsum(lines) // _PAGE_LINES * (sum(lines) > _PAGE_LINES)
            for own in np.split(body, np.flatnonzero(np.diff(page)) + 1):
                title = _latex(self.title + " (continued)" * bool(pieces))
                side = "l" if len(self.title) < _PAGE_FIGURES else r"p{0.9\linewidth}"
                piece = [
                    r"\small\setlength{\tabcolsep}{0.3em}",
                    rf"\begin{{tabular}}{{{layout}}}",
                    r"\toprule",
                    rf"\multicolumn{{{len(rooms)}}}{{{side}}}{{\textbf{{{title}}}}} \\",
                    *(*head, r"\midrule", *own, r"\bottomrule", r"\end{tabular}"),
                ]
                opening, closing = (r"\begin{center}", r"\end{center}") if center else "{}"
                pieces.append("\n".join([opening, *piece, closing]))
        return "\n\n".join(pieces)

    def _latex_layouts(self) -> Iterator[tuple[dict[int, int], str, list[int]]]:
        """Columns that fit across a page with their widths, the layout, and each row's lines."""
        rows = self.rows
        if not self._headed:
            left, right = _PAGE_WIDTH // 4, 2 * _PAGE_WIDTH // 3
            lines = [1 + max(len(name) // left, len(text) // right) for name, text in rows]
            yield {0: left, 1: right}, r"p{0.28\linewidth}p{0.67\linewidth}", lines
            return
        label, *sizes = (max(map(len, column)) for column in zip(*self._cells, strict=True))
        widths = np.minimum(sizes, _PAGE_HEADING) + _GAP
        wrapped = f"p{{{_PAGE_HEADING * _CHARACTER_EMS:g}em}}"
        start = 0
        while start < len(widths):
            stop = start + int(np.searchsorted(np.cumsum(widths[start:]), _PAGE_FIGURES, "right"))
            taken = int(widths[start:stop].sum())
            room = _PAGE_WIDTH - _GAP - taken
            ems = taken * _CHARACTER_EMS
            layout = "l" if label <= room else rf"p{{\dimexpr\linewidth-{ems:g}em\relax}}"
            layout += "".join(
                wrapped if size > _PAGE_HEADING else "r" for size in sizes[start:stop]
            )
            rooms = {0: room} | dict.fromkeys(range(1 + start, 1 + stop), _PAGE_HEADING)
            yield rooms, layout, [1 + len(r[0]) // room for r in rows]
            start = stop

    def as_csv(self, **_: Any) -> str:
        return _csv(self._cells)


class Report(Summary):
    """A statsmodels summary of `Table` blocks followed by notes.

    After the first block come those whose titles are in ``order``, and then the others that are
    not ``hidden``.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        notes: Iterable[str] = (),
        order: Sequence[str] = (),
        hidden: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.tables, self._order, self._hidden = list(tables), list(order), set(hidden)
        self.add_extra_txt(map(_one_line, notes))

    @property
    def _notes(self) -> list[str]:
        return self.extra_txt.splitlines()

    @property
    def _blocks(self) -> list[Table]:
        blocks = [block for table in self.tables for block in Table.of(table).blocks()]
        shown = [block for block in blocks[1:] if block.title not in self._hidden]
        shown.sort(key=lambda block: [*self._order, block.title].index(block.title))
        return blocks[:1] + shown

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        """The summary as plain text. Blocks with the same headings share their columns."""
        tables = self._blocks
        figures = [table for table in tables if table.headings is not None]
        shared = {
            id(table): np.max([t.widths for t in figures if t.headings == table.headings], axis=0)
            for table in figures
        }
        width = max([_WIDTH, *(int(widths.sum()) for widths in shared.values())])
        blocks = [table.as_text(width, list(shared.get(id(table), ()))) for table in tables]
        notes = [_wrap(note, width, "* ", "  ") for note in self._notes]
        return "\n".join([*blocks, "=" * width, *notes])

    def as_html(self) -> str:
        """The summary as HTML."""
        notes = [f"<p>{html.escape(note)}</p>" for note in self._notes]
        # These classes stop a notebook from reading dollar signs in labels as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *(table.as_html() for table in self._blocks), *notes, "</div>"])

    def as_latex(self) -> str:
        """The summary as LaTeX, which needs the booktabs package."""
        tables = [table.as_latex_tabular() for table in self._blocks]
        return "\n\n".join([*tables, *map(_latex, self._notes)])

    def as_csv(self) -> str:
        """The summary as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
        notes = _csv([note] for note in self._notes)
        return "\n".join([*(_csv([[one.title]]) + one.as_csv() for one in self._blocks), notes])


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _wrap(text: str, width: int, first: str, others: str) -> str:
    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=others,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _latex(text: str, room: int = _PAGE_FIGURES // 2) -> str:
    """A word of more than ``room`` characters is allowed to break."""
    if _NUMBER.fullmatch(text):
        return text.replace("-", "$-$")
    pieces = re.sub(rf"\S{{{room + 1},}}", lambda word: _BREAK.sub("\\g<0>\n", word[0]), text)
    text = r"\allowbreak{}".join(piece.translate(_LATEX) for piece in pieces.split("\n"))
    text = text.replace("--", "-{}-")
    # The end of the row before would take either sign as its own argument.
    return "{}" + text if text.lstrip().startswith(("[", "*")) else text


def _csv(rows: Iterable[Sequence[str]]) -> str:
    def inert(cell: str) -> str:
        runs = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
        return "'" + cell if runs else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(inert, row) for row in rows])
    return text.getvalue()


def interval_headings(alpha: float) -> list[str]:
    """The headings of an interval's two columns, as statsmodels writes them."""
    return [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
