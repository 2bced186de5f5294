"""The `cache` command."""

from typing import Annotated

import typer

from ortnorm.errors import escape_control_characters


def manage_cache(should_clear: Annotated[bool, typer.Option("--clear", help="Delete them all.")] = False) -> None:
    """Show the optimized models that sessions have cached, or delete them."""
    from ortnorm.session import cache

    if should_clear:
        cache.clear_cache()
    entries = cache.list_entries()
    for entry in entries:
        line = f"{entry.byte_count / 1e6:8.1f} MB  {entry.original_name}: {entry.report.format_counts()}"
        print(escape_control_characters(line))

    total_bytes = sum(entry.byte_count for entry in entries)
    usage = f"{total_bytes / 1e6:.0f} MB of {cache.MAX_BYTES / 1e6:.0f} MB"
    summary = f"{len(entries)} in {cache.get_entries_directory()}: {usage}."
    if not cache.is_enabled():
        summary += f" It is turned off by {cache.DISABLE_VARIABLE}."
    print(escape_control_characters(summary))
