"""Where the commands print. Nothing is parsed as markup, and lines are left for the terminal to wrap."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from haloconv._bench import report


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """As Rich's own, whose exit status would say that a result was wrong."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)


stdout = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(message: str) -> None:
    stderr.print(Text("note: ", "yellow").append(report.printable(message)))


@contextmanager
def progress(description: str, steps: int) -> Iterator[Callable[[], None]]:
    """Gives the function that counts a step. Only that redraws the bar: a thread would disturb the timing."""
    columns = TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = stdout if stdout.is_terminal else stderr
    if not console.is_terminal:  # in some versions of Rich, even a disabled bar prints a line
        yield lambda: None
        return
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.update, bar.add_task(description, total=steps), advance=1, refresh=True)
