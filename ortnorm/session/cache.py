"""An on-disk cache of optimized models, keyed by the content of the original models.

An *entry* is a directory with a model, an optional data file, and a manifest. Its name is the key plus a random suffix,
so no two processes write to the same entry, and a file cannot change between its validation and its use. The manifest
holds the digests of the other files, and is renamed to its final name last. A cache hit only reads. Any failure in this
module is treated as a cache miss.
"""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ortnorm.directories import (
    create_locked_directory,
    get_cache_directory,
    hold_file_lock,
    is_abandoned,
    is_owned_by_user,
    is_trusted,
    remove_directory,
)
from ortnorm.errors import OrtnormError
from ortnorm.report import Report
from ortnorm.session.prepared import OverrideProbes, PreparedModel
from ortnorm.session.settings import Settings

MAX_BYTES = 8 * 10**9
DISABLE_VARIABLE = "ORTNORM_NO_CACHE"
MODEL_NAME = "model.onnx"
DATA_NAME = "model.data"

_MANIFEST_NAME = "manifest.json"
_PARTIAL_MANIFEST_NAME = "manifest.partial"
_FILE_NAMES = (_MANIFEST_NAME, _PARTIAL_MANIFEST_NAME, MODEL_NAME, DATA_NAME)
"""The only files that ortnorm deletes from an entry, in the order of deletion. The manifest must be first."""
_KEY_LENGTH = 32
_ENTRY_NAME = re.compile(rf"ortnorm-[0-9a-f]{{{_KEY_LENGTH}}}-\w+")
_MAX_HASH_THREADS = 8
_WRITER_TIMEOUT_SECONDS = 60


class _Manifest(NamedTuple):
    """The content of a manifest file. The field names are its JSON keys."""

    original_name: str
    original_data: dict[str, str]
    """The digest of each data file of the original model, by location."""
    files: dict[str, str]
    """The digest of each file of the entry, by name."""
    byte_count: int
    small_models: list[str]
    """The two `PreparedModel.probes` and `PreparedModel.output_metadata_model`, in Base64."""
    report: dict[str, object]
    setting: str
    """`PreparedModel.session_fingerprint`."""


class EntrySummary(NamedTuple):
    directory: Path
    original_name: str
    byte_count: int
    report: Report


def get_entries_directory() -> Path:
    return get_cache_directory() / "optimized"


def is_enabled() -> bool:
    return os.environ.get(DISABLE_VARIABLE, "0") in ("", "0")


def _compute_digest(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return blake3(content).hexdigest()
    if not content.is_file():  # Reading a pipe would consume the data that ONNX Runtime needs.
        raise FileNotFoundError(content)
    # With an explicit thread count, blake3 starts new threads. Its shared thread pool would not survive a fork.
    thread_count = min(os.cpu_count() or 1, _MAX_HASH_THREADS)
    return blake3(max_threads=thread_count).update_mmap(content).hexdigest()


def _compute_json_digest(content: object) -> str:
    return _compute_digest(json.dumps(content).encode())


def _matches_digests(directory: Path, digests: dict[str, str]) -> bool:
    return all(_compute_digest(directory / name) == digest for name, digest in digests.items())


@cache
def _compute_software_digest() -> str:
    """Hash ortnorm's source. Unlike a version, that reflects edits to a checkout."""
    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _compute_digest(b"".join(path.read_bytes() for path in source_paths))


def _read_manifest(directory: Path) -> _Manifest | None:
    """Return None if the manifest is missing or corrupt, or has the fields of another version of ortnorm."""
    with suppress(OSError, TypeError, ValueError):
        digest, content = json.loads((directory / _MANIFEST_NAME).read_bytes())
        if digest == _compute_json_digest(content):
            return _Manifest(**content)
    return None


def _write_manifest(directory: Path, manifest: _Manifest) -> None:
    content = manifest._asdict()
    partial_path = directory / _PARTIAL_MANIFEST_NAME
    partial_path.write_text(json.dumps([_compute_json_digest(content), content]))
    partial_path.replace(directory / _MANIFEST_NAME)


def _read_prepared_model(directory: Path, manifest: _Manifest) -> PreparedModel:
    constants_probe, external_data_probe, output_metadata_model = map(base64.b64decode, manifest.small_models)
    return PreparedModel(
        report=Report.from_dict(manifest.report),
        model=directory / MODEL_NAME if MODEL_NAME in manifest.files else None,
        data_path=directory / DATA_NAME if DATA_NAME in manifest.files else None,
        probes=OverrideProbes(constants_probe, external_data_probe),
        output_metadata_model=output_metadata_model,
        session_fingerprint=manifest.setting,
    )


def _list_entry_directories(prefix: str = "") -> list[Path]:
    """Return only the trusted entries, because another user could plant a malicious model."""
    parent = get_entries_directory()
    directories = []
    for path in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            is_entry = _ENTRY_NAME.fullmatch(path.name) and path.is_dir()
            if is_entry and is_trusted(parent) and is_trusted(path):
                directories.append(path)
    return directories


def _remove_entry(directory: Path) -> None:
    """Remove the entry in `directory`, unless a process is still writing it."""
    if is_abandoned(directory):
        remove_directory(directory, _FILE_NAMES)


def list_entries() -> list[EntrySummary]:
    """Return the complete entries, oldest first."""
    entries = {}
    for directory in _list_entry_directories():
        with suppress(OSError):
            if manifest := _read_manifest(directory):
                report = Report.from_dict(manifest.report)
                sort_key = ((directory / _MANIFEST_NAME).stat().st_mtime_ns, directory)
                entries[sort_key] = EntrySummary(directory, manifest.original_name, manifest.byte_count, report)
    return [entries[sort_key] for sort_key in sorted(entries)]


def _remove_incomplete_entries() -> None:
    for directory in _list_entry_directories():
        # The manifest is read twice, because the writer may have finished after the first read.
        if not _read_manifest(directory) and is_abandoned(directory) and not _read_manifest(directory):
            remove_directory(directory, _FILE_NAMES)


def _evict_oldest_entries() -> None:
    entries = list_entries()
    byte_count = sum(entry.byte_count for entry in entries)
    for entry in entries:
        if byte_count > MAX_BYTES:
            _remove_entry(entry.directory)
            byte_count -= entry.byte_count


def clear_cache() -> None:
    for directory in _list_entry_directories():
        _remove_entry(directory)
        if (directory / _MANIFEST_NAME).exists() and not os.access(directory, os.W_OK):
            raise OrtnormError(f"cannot clear {directory.parent}: it is read-only")


class CacheKey:
    """Identifies the entries for one model file and one value of `Settings`."""

    def __init__(self, model_path: Path, data_directory: Path, settings: Settings) -> None:
        self.model_path = model_path
        self.data_directory = data_directory
        self.model_digest = _compute_digest(model_path)
        key_digest = _compute_json_digest([_compute_software_digest(), settings, self.model_digest])
        self.entry_prefix = f"ortnorm-{key_digest[:_KEY_LENGTH]}-"

    def find_entry(self) -> PreparedModel | None:
        for directory in _list_entry_directories(self.entry_prefix):
            with suppress(OSError):
                manifest = _read_manifest(directory)
                if not manifest or not _matches_digests(self.data_directory, manifest.original_data):
                    continue
                if _matches_digests(directory, manifest.files):
                    return _read_prepared_model(directory, manifest)
        return None


def compute_key(model_path: str | None, data_directory: Path | None, settings: Settings) -> CacheKey | None:
    """Return the key, or None if the cache is disabled or `model_path` is None or unreadable.

    A model that is passed as bytes has no `model_path`. It may have been decrypted, so it must not be written to disk.
    """
    with suppress(OSError, ValueError):
        if model_path and is_enabled():
            return CacheKey(Path(model_path), data_directory or Path(model_path).parent, settings)
    return None


class EntryWriter(NamedTuple):
    key: CacheKey
    directory: Path
    original_data_digests: dict[str, str]
    """The digest of each data file of the original model, by location, from before the optimizer read the files."""

    def publish_entry(self, prepared: PreparedModel) -> None:
        """Complete the entry, unless the original has changed, in which case it is unknown what was optimized."""
        with suppress(OSError):
            is_outside_entry = isinstance(prepared.model, Path) and prepared.model.parent != self.directory
            if not is_outside_entry and self._is_original_unchanged():
                self._write_entry(prepared)

    def _is_original_unchanged(self) -> bool:
        if _compute_digest(self.key.model_path) != self.key.model_digest:
            return False
        return _matches_digests(self.key.data_directory, self.original_data_digests)

    def _write_entry(self, prepared: PreparedModel) -> None:
        if isinstance(prepared.model, bytes):
            (self.directory / MODEL_NAME).write_bytes(prepared.model)
        contents = {MODEL_NAME: prepared.model, DATA_NAME: prepared.data_path}
        paths = [self.directory / name for name, content in contents.items() if content]
        small_models = (prepared.probes.constants, prepared.probes.external_data, prepared.output_metadata_model)
        manifest = _Manifest(
            original_name=self.key.model_path.name,
            original_data=self.original_data_digests,
            files={path.name: _compute_digest(path) for path in paths},
            byte_count=sum(path.stat().st_size for path in paths),
            small_models=[base64.b64encode(model).decode() for model in small_models],
            report=prepared.report.as_dict(),
            setting=prepared.session_fingerprint,
        )
        if manifest.byte_count > MAX_BYTES:
            return
        _write_manifest(self.directory, manifest)
        self._remove_duplicate_entries()
        _evict_oldest_entries()

    def _remove_duplicate_entries(self) -> None:
        """Remove the corrupt or concurrently written entries for the same original. This entry's lock protects it."""
        for directory in _list_entry_directories(self.key.entry_prefix):
            manifest = _read_manifest(directory)
            if manifest and manifest.original_data == self.original_data_digests:
                _remove_entry(directory)


def _create_entries_directory() -> bool:
    """Return whether this user may write entries."""
    parent = get_entries_directory()
    parent.mkdir(0o700, parents=True, exist_ok=True)
    if not is_owned_by_user(parent):
        return False
    parent.chmod(0o700)
    return True


@contextmanager
def wait_for_other_writers(key: CacheKey | None) -> Iterator[None]:
    """Let one process at a time optimize the model of `key`. After a timeout, the block runs without the lock."""
    with ExitStack() as stack:
        with suppress(OSError):  # filelock's Timeout is an OSError.
            if key and _create_entries_directory():
                lock_path = get_entries_directory() / f"{key.entry_prefix}writer.lock"
                stack.enter_context(hold_file_lock(lock_path, _WRITER_TIMEOUT_SECONDS))
        yield


def _open_writer(stack: ExitStack, key: CacheKey, data_locations: list[str]) -> EntryWriter | None:
    parent = get_entries_directory()
    with suppress(OSError):
        data_digests = {location: _compute_digest(key.data_directory / location) for location in data_locations}
        if _create_entries_directory():
            _remove_incomplete_entries()
            directory = stack.enter_context(create_locked_directory(parent, key.entry_prefix))
            return EntryWriter(key, directory, data_digests)
    return None


@contextmanager
def create_entry(key: CacheKey | None, data_locations: list[str]) -> Iterator[EntryWriter | None]:
    """Yield a writer for a new entry, or None if `key` is None or the cache is not writable.

    `data_locations` names the data files of the original model. The entry is removed unless the block publishes it.
    """
    writer = None
    try:
        with ExitStack() as stack:
            writer = _open_writer(stack, key, data_locations) if key else None
            yield writer
    finally:
        if writer and not (writer.directory / _MANIFEST_NAME).exists():
            remove_directory(writer.directory, _FILE_NAMES)
