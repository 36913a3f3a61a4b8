"""Tables of text, rendered so that users' labels stay text in every format."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

_WIDTH = 78
_LABELS = 24  # the usual width of the first column
_GAP = 2
_NUMBER = re.compile(r"-?\d[\d.]*(e[+-]\d+)?")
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
    """

    def __init__(
        self, title: str, rows: Iterable[Sequence[str]], headings: Sequence[str] | None = None
    ) -> None:
        self.rows = [[_one_line(cell) for cell in row] for row in rows]
        self.headings = None if headings is None else ["", *map(_one_line, headings)]
        super().__init__(self._cells, title=_one_line(title))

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
        return self.rows if self.headings is None else [self.headings, *self.rows]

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
        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(_latex, cells)) + r" \\"

        count = len(self.widths)
        columns = r"lp{0.7\linewidth}" if self.headings is None else "l" + "r" * (count - 1)
        lines = [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            rf"\multicolumn{{{count}}}{{l}}{{\textbf{{{_latex(self.title)}}}}} \\",
            *([] if self.headings is None else [line(self.headings)]),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join([r"\begin{center}", *lines, r"\end{center}"] if center else lines)

    def as_csv(self, **_: Any) -> str:
        return _csv([[self.title], *self._cells])


class Report(Summary):
    """A statsmodels summary of `Table` blocks followed by notes."""

    def __init__(self, tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
        super().__init__()
        self.tables = list(tables)
        self.add_extra_txt(map(_one_line, notes))

    @property
    def _notes(self) -> list[str]:
        return self.extra_txt.splitlines()

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        """The summary as plain text. Blocks with the same headings share their columns."""
        figures = [table for table in self.tables if table.headings is not None]
        shared = {
            id(table): np.max([t.widths for t in figures if t.headings == table.headings], axis=0)
            for table in figures
        }
        width = max([_WIDTH, *(int(widths.sum()) for widths in shared.values())])
        blocks = [table.as_text(width, list(shared.get(id(table), ()))) for table in self.tables]
        notes = [_wrap(note, width, "* ", "  ") for note in self._notes]
        return "\n".join([*blocks, "=" * width, *notes])

    def as_html(self) -> str:
        """The summary as HTML."""
        notes = [f"<p>{html.escape(note)}</p>" for note in self._notes]
        # These classes stop a notebook from reading dollar signs in labels as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *(table.as_html() for table in self.tables), *notes, "</div>"])

    def as_latex(self) -> str:
        """The summary as LaTeX, which needs the booktabs package."""
        tables = [table.as_latex_tabular() for table in self.tables]
        return "\n\n".join([*tables, *map(_latex, self._notes)])

    def as_csv(self) -> str:
        """The summary as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
        notes = _csv([note] for note in self._notes)
        return "\n".join([*(table.as_csv() for table in self.tables), notes])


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


def _latex(text: str) -> str:
    if _NUMBER.fullmatch(text):
        return text.replace("-", "$-$")
    text = text.translate(_LATEX).replace("--", "-{}-")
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
