"""Progress for people, always on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from secateur_core.threads import is_worker, stop_if_asked

# Column names and ids are users' text, and must not be read as markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar that shows on a terminal while the block runs. Call what it yields with the steps just done.

    In one of several threads it shows nothing, and each call is a point at which the thread can be stopped.
    """
    if is_worker():
        yield lambda steps: stop_if_asked()
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_console, transient=True, disable=not _console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)
