"""Progress bars and tables, and a standard output that holds only the result."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from batchenv.errors import MissingExtraError
from batchenv.system.extras import require


@contextlib.contextmanager
def progress(total: int, unit: str) -> Iterator[Callable[[int, str], None]]:
    """Gives ``show(done, note)``, which draws a bar if standard error is a terminal."""
    try:
        tqdm = require("tqdm", "a progress bar").tqdm if sys.stderr.isatty() else None
    except MissingExtraError as error:
        print(error, file=sys.stderr)
        tqdm = None
    if tqdm is None:
        yield lambda done, note: None
        return
    with tqdm(total=total, unit=unit, leave=False) as bar:

        def show(done: int, note: str) -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(done - bar.n)

        yield show


@contextlib.contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Send what envs print, in C or in workers too, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Aligned columns: text to the left, and the figures after it to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def placement(workers: int) -> str:
    return count(workers, "worker") if workers else "in-process"
