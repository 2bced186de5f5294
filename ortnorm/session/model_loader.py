"""Gives a host the optimized model, from the cache or from the optimizer, or else the original."""

import gc
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ortnorm.errors import OrtnormError, escape_control_characters, get_first_line
from ortnorm.report import Report
from ortnorm.session import cache
from ortnorm.session.imports import import_lock
from ortnorm.session.prepared import PreparedModel
from ortnorm.session.settings import Settings

if TYPE_CHECKING:
    import onnxruntime as ort

SAVES_MODEL_REASON = "the program saves it, and expects that file to load without ortnorm"
_MAX_TRIAGED_BYTES = 1 << 14


class LeaveUnoptimized(Exception):
    """The original is to be loaded, with no warning. The message is the reason."""


class Outcome(NamedTuple):
    report: Report | None
    reason: str = ""
    """Why there is no report."""
    is_failure: bool = False

    def format_summary(self) -> str:
        return self.report.format_counts() if self.report else f"runs as it is: {self.reason}"

    def format_warning(self) -> str:
        return f"cannot optimize the model, so it runs as it is: {escape_control_characters(self.reason)}"


def _is_in_ort_format(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(b"ORTM", 4)
    if not Path(source).is_file():
        return False
    with Path(source).open("rb") as file:
        return _is_in_ort_format(file.read(8))


class ModelLoader(ABC):
    """A subclass creates the sessions of one kind of host."""

    options: "ort.SessionOptions | None" = None
    """Those of the session, if it is a Python one."""
    caller_options: "ort.SessionOptions | None" = None
    """The same, if the caller has passed them. They may then override weights."""

    def __init__(self, source: str | bytes, data_directory: Path | None) -> None:
        self.source = source
        self.data_directory = data_directory
        self.cacheable_path = source if isinstance(source, str) else None

    @abstractmethod
    def prepare_session(self) -> Settings:
        """This precedes every attempt to load a model."""

    @abstractmethod
    def load_prepared_model(self, prepared: PreparedModel) -> None:
        """Do nothing if `prepared` has no model."""

    @abstractmethod
    def load_original_model(self) -> None: ...

    def accepts_cached_model(self, cached: PreparedModel) -> bool:
        return True

    def compute_fingerprint(self) -> str:
        """Return `PreparedModel.session_fingerprint` for the model that has just been loaded."""
        return ""

    def load_model(self) -> Outcome:
        """If the original is invalid too, this raises the error of `load_original_model`."""
        try:
            outcome = Outcome(self._load_optimized_model())
        except LeaveUnoptimized as reason:
            outcome = Outcome(None, str(reason))
        except OrtnormError as error:
            outcome = Outcome(None, str(error), is_failure=True)
        except Exception as error:  # A drop-in replacement must load every model that ONNX Runtime loads.
            outcome = Outcome(None, f"{type(error).__name__}: {get_first_line(error)}", is_failure=True)
        if outcome.is_failure:
            gc.collect()  # This frees the weights of the failed attempt.
        if not (outcome.report and outcome.report.fused):
            self.load_original_model()
        return outcome

    def _load_optimized_model(self) -> Report:
        settings = self.prepare_session()
        if _is_in_ort_format(self.source):
            raise LeaveUnoptimized("it is in ONNX Runtime's .ort format")
        key = cache.compute_key(self.cacheable_path, self.data_directory, settings)
        if report := self._load_cached_model(key) or self._report_trivial_model(settings):
            return report
        with cache.wait_for_other_writers(key):
            return self._load_cached_model(key) or self._optimize_and_load(settings, key)

    def _load_cached_model(self, key: cache.CacheKey | None) -> Report | None:
        if key and (cached := key.find_entry()):
            # Another process may have removed the entry meanwhile. A persistent error recurs after optimizing.
            with suppress(Exception):
                if self.accepts_cached_model(cached):
                    self.load_prepared_model(cached)
                    return cached.report
        return None

    def _report_trivial_model(self, settings: Settings) -> Report | None:
        """Only a model that is given as bytes pays for the optimizer at every start."""
        if isinstance(self.source, str) or self.data_directory or len(self.source) > _MAX_TRIAGED_BYTES:
            return None
        with import_lock:
            from ortnorm.session.triage import report_trivial_model

        return report_trivial_model(self.source, str(settings.choices.target))

    def _optimize_and_load(self, settings: Settings, key: cache.CacheKey | None) -> Report:
        """Handle a cache miss, and store the result under `key` if possible."""
        with import_lock:
            from ortnorm.session import preparing

        original = preparing.load_original_model(self.source, self.data_directory, self.caller_options)
        if original.has_overrides:
            key = None  # Like a model that is passed as bytes, weights from the options must not be written to disk.
        with cache.create_entry(key, original.data_locations) as writer:
            model_path = writer.directory / cache.MODEL_NAME if writer else None
            preparation = preparing.prepare_model(original, self.options, settings, model_path)
            del original  # This lets `prepare_model` free the weights before ONNX Runtime loads them.
            with preparation as prepared:
                self.load_prepared_model(prepared)
                if writer:
                    fingerprint = self.compute_fingerprint() if prepared.model else ""
                    writer.publish_entry(replace(prepared, session_fingerprint=fingerprint))
        return prepared.report
