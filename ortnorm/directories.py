"""The cache directory, and private directories that are cleaned up even after their process is killed.

The process that uses a private directory holds the lock file in it. The operating system releases the lock when the
process ends, so any later process can detect that the directory is abandoned. No process ever waits for such a lock.
"""

import gc
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

if TYPE_CHECKING:
    from filelock import BaseFileLock

CANNOT_DELETE_OPEN_FILES = os.name == "nt"
"""Windows cannot delete or replace a file that is open or mapped, and ONNX Runtime maps a model's data file."""

_TEMPORARY_PREFIX = "ortnorm-"
_LOCK_NAME = "ortnorm.lock"
_LOCK_GRACE_SECONDS = 60
"""An empty directory that is younger than this may not have been locked yet."""


def get_cache_directory() -> Path:
    """Return `ORTNORM_CACHE` if it is set, or else the platform's cache directory for ortnorm."""
    if configured_path := os.environ.get("ORTNORM_CACHE"):
        # Service files and Dockerfiles pass `~` and `$HOME` unexpanded.
        # `Path.expanduser` would raise if the user has no home directory.
        return Path(os.path.expanduser(os.path.expandvars(configured_path)))  # noqa: PTH111
    return platformdirs.user_cache_path("ortnorm", appauthor=False, opinion=False)


def is_owned_by_user(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()


def is_trusted(path: Path) -> bool:
    """Return whether `path` belongs to this user, or only root can change it, as in an image that root has built."""
    status = path.stat()
    return is_owned_by_user(path) or (status.st_uid == 0 and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


@contextmanager
def hold_file_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Wait for the lock, by default without a limit. Its file is removed afterwards."""
    from filelock import FileLock  # It is slow to import, and a cache hit needs no lock.

    with FileLock(path, timeout):
        try:
            yield
        finally:
            if not CANNOT_DELETE_OPEN_FILES:  # On Windows, FileLock removes the file itself.
                path.unlink(missing_ok=True)  # A process that is waiting for this file then creates a new one.


def _create_lock(directory: Path, timeout: float) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(directory / _LOCK_NAME, timeout, preserve_lock_file=True)


@contextmanager
def create_locked_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """Create a private directory and hold its lock. The caller removes it."""
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with _create_lock(directory, timeout=1):
        yield directory


def is_abandoned(directory: Path) -> bool:
    """Return whether `directory` belongs to this user, and the process that locked it has released the lock."""
    with suppress(OSError):  # filelock's Timeout is an OSError.
        if directory.is_symlink() or not is_owned_by_user(directory):
            return False
        is_empty = all(path.name == _LOCK_NAME for path in directory.iterdir())
        if is_empty and time.time() - directory.stat().st_mtime < _LOCK_GRACE_SECONDS:
            return False
        with _create_lock(directory, timeout=0):
            return True
    return False


def _list_removable_paths(directory: Path, file_names: Collection[str] | None) -> list[Path]:
    """Return the existing paths among `file_names`, in that order, or all but the lock file if it is None."""
    existing_names = [path.name for path in directory.iterdir() if path.name != _LOCK_NAME]
    if file_names is None:
        file_names = existing_names
    return [directory / name for name in file_names if name in existing_names]


def remove_directory(directory: Path, file_names: Collection[str] | None = None) -> None:
    """Remove `file_names` from `directory`, or all its contents if that is None, and then `directory` if it is empty.

    After a failure the lock file remains, so that a later process retries.
    """
    with suppress(OSError):
        for path in _list_removable_paths(directory, file_names):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        # Windows may accept the deletion of a mapped file, and list the file until it is unmapped.
        if not _list_removable_paths(directory, file_names):
            (directory / _LOCK_NAME).unlink(missing_ok=True)
            directory.rmdir()


def _remove_abandoned_temporary_directories(parent: Path) -> None:
    lock_files = list(parent.glob(f"{_TEMPORARY_PREFIX}*/{_LOCK_NAME}"))
    if lock_files and CANNOT_DELETE_OPEN_FILES:
        gc.collect()  # Unreachable graphs and sessions keep their files open until they are collected.
    for lock_file in lock_files:
        if is_abandoned(lock_file.parent):
            remove_directory(lock_file.parent)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory, and remove it on exit.

    This also removes earlier ones whose process was killed, or that Windows could not delete at the time.
    """
    parent = Path(tempfile.gettempdir())
    directory = None
    try:
        with create_locked_directory(parent, _TEMPORARY_PREFIX) as directory:
            yield directory
    finally:
        if directory:
            remove_directory(directory)
        _remove_abandoned_temporary_directories(parent)
