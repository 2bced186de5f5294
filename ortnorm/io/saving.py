"""Saves a model and its external data atomically.

The data file is named after the digest of its content, so a save never overwrites different data. The data file is
complete on disk before the model file is renamed to the output path, and that rename alone commits the save.
"""

import filecmp
import hashlib
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ortnorm.directories import CANNOT_DELETE_OPEN_FILES, hold_file_lock
from ortnorm.errors import OrtnormError
from ortnorm.io.error_context import add_error_context
from ortnorm.io.external import DATA_FILES, MANAGED_DATA_NAME, format_managed_data_name
from ortnorm.io.parsing import MODEL_FIRST_BYTE
from ortnorm.io.serializing import needs_data_file, serialize_model, write_weights

_IS_DIRECTORY = "is a directory; name the file to write"


def save(model: ir.Model, path: str | os.PathLike) -> None:
    """Write `model` to `path`. On failure, raise `OrtnormError` and leave any existing model at `path` intact."""
    file_name = os.fsdecode(path)
    output_path = Path(file_name)
    with add_error_context(f"cannot save {file_name}"):
        if file_name.endswith((os.sep, "/")) or output_path.name in ("", ".."):
            raise OrtnormError(_IS_DIRECTORY)
        output_path.parent.stat()  # This raises if the directory is missing. Acquiring the lock would create it.
        with hold_file_lock(_get_hidden_path(output_path, "lock")):
            # Any check needs the lock: even a stat opens the output, which on Windows makes a concurrent save fail.
            _check_replaceable(model, output_path)
            old_data_paths = _list_managed_data_files(output_path)
            new_data_path = _replace_output(model, output_path)
            with suppress(OSError):  # The save has succeeded, so at worst an unused file remains.
                for old_data_path in old_data_paths:
                    if old_data_path != new_data_path and not _is_referenced(old_data_path, if_unreadable=True):
                        old_data_path.unlink()


def _check_replaceable(model: ir.Model, output_path: Path) -> None:
    if not output_path.exists():
        return
    if output_path.is_dir():
        raise OrtnormError(_IS_DIRECTORY)
    if not output_path.is_file():
        raise OrtnormError("is not a regular file")
    if output_path.resolve() in model.meta.get(DATA_FILES, ()) or _is_data_file(output_path):
        raise OrtnormError("holds the external data of a model")


def _replace_output(model: ir.Model, output_path: Path) -> Path | None:
    """Write `model` to staging files and rename them. Return the path of the data file, or None if there is none."""
    # The names are fixed, so that the next save removes the staging files of a killed one.
    staged_model_path = _get_hidden_path(output_path, "partial")
    staged_data_path = _get_hidden_path(output_path, "partial-data")
    data_path = None
    is_data_new = False

    def compute_data_location() -> str:
        nonlocal data_path
        if staged_data_path.stat().st_size == 0:
            return ""
        with staged_data_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        data_path = output_path.with_name(format_managed_data_name(output_path.name, digest))
        return data_path.name

    try:
        if needs_data_file(model):
            with _create_staging_file(staged_data_path, output_path) as file:
                proto = write_weights(model, file, compute_data_location)
        else:
            proto = serialize_model(model)
        with _create_staging_file(staged_model_path, output_path) as file:
            file.write(proto.SerializeToString())
        if data_path:
            is_data_new = not data_path.exists()
            # On Windows, an identical file from an earlier save is kept, because a session may have mapped it.
            can_reuse_data = (
                CANNOT_DELETE_OPEN_FILES and not is_data_new and filecmp.cmp(staged_data_path, data_path, shallow=False)
            )
            if not can_reuse_data:
                _rename_durably(staged_data_path, data_path)
        _rename_durably(staged_model_path, output_path)
    finally:
        # If the model has not been renamed, no model references the new data file.
        if data_path and is_data_new and staged_model_path.exists():
            data_path.unlink(missing_ok=True)
        staged_data_path.unlink(missing_ok=True)
        staged_model_path.unlink(missing_ok=True)
    return data_path


def _get_hidden_path(output_path: Path, suffix: str) -> Path:
    return output_path.with_name(f".{output_path.name}.{suffix}")


@contextmanager
def _create_staging_file(path: Path, output_path: Path) -> Iterator[BinaryIO]:
    """Create `path` with the permissions of `output_path`, if that exists, and sync it to disk when the block ends."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        with suppress(OSError):  # The output may not exist, or the file system may lack permissions.
            if sys.platform != "win32":  # On Windows, a file inherits the permissions of its directory.
                permissions = output_path.stat().st_mode & 0o777
                os.fchmod(file.fileno(), permissions | stat.S_IRUSR)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _rename_durably(source: Path, destination: Path) -> None:
    """Rename `source` and sync the directory, so that the order of renames survives a power failure.

    If `destination` is a symlink, the link is replaced and its target is untouched.
    """
    source.replace(destination)
    with suppress(OSError):  # Some file systems cannot sync a directory.
        directory_descriptor = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


def _list_managed_data_files(output_path: Path) -> list[Path]:
    """Return the data files that ortnorm wrote for `output_path`, and that the model at that path references."""
    if output_path.is_symlink():  # The link's target survives the save, and still needs its data.
        return []
    data_paths = []
    for path in _list_siblings(output_path):
        match = MANAGED_DATA_NAME.fullmatch(path.name)
        is_named_after_output = match is not None and match["model_name"] == output_path.name
        if is_named_after_output and not path.is_symlink() and _references_data(output_path, path, if_unreadable=False):
            data_paths.append(path)
    return data_paths


def _is_referenced(data_path: Path, *, if_unreadable: bool) -> bool:
    """Return whether any model in the same directory, such as a renamed copy of the output, references `data_path`."""
    return any(_references_data(path, data_path, if_unreadable=if_unreadable) for path in _list_siblings(data_path))


def _is_data_file(path: Path) -> bool:
    # Usually `path` is a model, and then its siblings need not be searched.
    if not MANAGED_DATA_NAME.fullmatch(path.name) and _has_model_header(path):
        return False
    return _is_referenced(path, if_unreadable=False)


def _has_model_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == MODEL_FIRST_BYTE


def _list_siblings(path: Path) -> list[Path]:
    return [sibling for sibling in path.parent.iterdir() if sibling.name != path.name]


def _references_data(model_path: Path, data_path: Path, *, if_unreadable: bool) -> bool:
    """Return whether `model_path` is a model that references `data_path`, or `if_unreadable` if it cannot be read."""
    # Searching for the serialized entry needs little memory, unlike parsing a model of up to 2 GB.
    location_entry = onnx.StringStringEntryProto(key="location", value=data_path.name).SerializeToString()
    try:
        if not model_path.is_file() or MANAGED_DATA_NAME.fullmatch(model_path.name):
            return False
        if not _has_model_header(model_path):
            return False
        with model_path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(location_entry) >= 0
    except OSError:
        return if_unreadable
