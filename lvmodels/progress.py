"""A progress bar that short jobs never pay for."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2.0


@contextmanager
def progress_bar(
    disp: bool | None, title: str, total: int | None = None
) -> Iterator[Callable[[str], None]]:
    """Give a function to call after each step, with the state of the job in words.

    With ``disp=None`` the bar appears after two seconds, on a terminal or in a notebook. It is
    cleared however the job ends.
    """
    began, steps, bar = time.monotonic(), 0, None

    def due() -> bool:
        if disp is not None:
            return bool(disp)
        return time.monotonic() - began > _QUIET_SECONDS and _watched()

    def advance(state: str) -> None:
        nonlocal steps, bar
        steps += 1
        if bar is not None:
            bar.set_postfix_str(state, refresh=False)
            bar.update()
        elif due():
            from tqdm import tqdm

            bar = tqdm(
                desc=title, total=total, initial=steps, unit=" steps", postfix=state, leave=False
            )

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
