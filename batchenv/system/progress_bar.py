"""A progress bar on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from batchenv.errors import MissingExtraError
from batchenv.system.extras import require


@contextlib.contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Callable[[int, str], None]]:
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
