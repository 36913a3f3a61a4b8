"""A summary whose tables are data frames, as statsmodels' ``summary2`` gives."""

from typing import Any

import numpy as np
from statsmodels.iolib.summary2 import Summary

from lvmodels.display.tables import Report, Table


class FrameReport(Summary):
    """It is rendered as a `Report`, so that users' labels stay text in every format."""

    def add_titled(self, title: str, frame: Any, **settings: Any) -> None:
        self.add_df(frame, **settings)
        self.settings[-1]["title"] = title

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        return self._report().as_text()

    def as_html(self) -> str:
        return self._report().as_html()

    def as_latex(self, label: str = "") -> str:
        return (rf"\label{{{label}}}" if label else "") + self._report().as_latex()

    def _report(self) -> Report:
        tables: list[Table] = []
        for frame, settings in zip(self.tables, self.settings, strict=True):
            rows = [
                [_text(cell, settings["float_format"]) for cell in row]
                for row in frame.itertuples(index=settings["index"])
            ]
            headings = [str(name) * settings["header"] for name in frame.columns]
            headings = headings if settings["index"] else headings[1:]
            prose = len(headings) == 1 and not settings["header"]
            title = settings.get("title", "") if tables else self.title or ""
            tables.append(Table(title, rows, None if prose else headings))
        return Report(tables, self.extra_txt)


def _text(cell: Any, float_format: str) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return "" if np.isnan(cell) else float_format % cell
