"""A progress bar that short jobs never pay for."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 2.0


@contextmanager
def progress_bar(
    disp: bool | None, title: str, total: int | None = None
) -> Iterator[Callable[[str], None]]:
    """Give a function to call after each step, with the state of the job in words.

    With ``disp=None`` the bar appears after two seconds, on a terminal or in a notebook. It is
    cleared however the job ends.
    """
    began, steps, latest, bar = time.monotonic(), 0, "", None
    lock = threading.Lock()

    def show() -> None:
        nonlocal bar
        from tqdm import tqdm

        class Bar(tqdm):
            def refresh(self, *_: Any, **__: Any) -> None:
                # Ctrl-C while tqdm 4.66 draws leaves its lock held, and the process cannot exit.
                with self.get_lock():
                    super().refresh(nolock=True)

        with lock:
            if bar is None:
                bar = Bar(
                    desc=title,
                    total=total,
                    initial=steps,
                    unit=" steps",
                    postfix=latest,
                    leave=False,
                )

    def advance(state: str) -> None:
        nonlocal steps, latest
        if disp or disp is None and time.monotonic() - began > _QUIET_SECONDS and _watched():
            show()
        with lock:
            steps, latest = steps + 1, state
            if bar is not None:
                bar.set_postfix_str(state, refresh=steps == 1)
                bar.update()

    # One step over a large sample can outlast the quiet time.
    timer = threading.Timer(_QUIET_SECONDS, show)
    try:
        if disp or disp is None and _watched():
            timer.start()
        yield advance
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if bar is not None:
            bar.close()


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
