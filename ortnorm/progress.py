"""Progress bars for long operations. They appear only in the command-line tool, and only on a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ortnorm.errors import escape_control_characters

if TYPE_CHECKING:
    import rich.progress

_active_display: "ContextVar[rich.progress.Progress | None]" = ContextVar("active_display", default=None)


@contextmanager
def enable_progress() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # The refresh rate is low, because rendering takes a core from any model that is being timed.
    display = Progress(*columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)
    token = _active_display.set(display)
    try:
        with display:
            yield
    finally:
        _active_display.reset(token)


@contextmanager
def track_stages(stage_count: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that the caller invokes at the start of each stage, with a description of that stage."""
    display = _active_display.get()
    if not display:
        yield lambda _: None
        return
    task = display.add_task("", total=stage_count)
    stage_indices = iter(range(stage_count))

    def begin_stage(description: str) -> None:
        description = escape_control_characters(description)
        display.update(task, completed=next(stage_indices), description=description, refresh=True)

    try:
        yield begin_stage
    finally:
        display.remove_task(task)


def track_items[T](items: Sequence[T], describe: Callable[[T], str]) -> Iterator[T]:
    with track_stages(len(items)) as begin_stage:
        for item in items:
            begin_stage(describe(item))
            yield item
