"""Makes a Python session load the optimized model instead of the original."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortnorm.errors import OrtnormError
from ortnorm.probing import (
    IDENTITY_MODEL,
    RuntimeSession,
    copy_options,
    create_unoptimized_options,
    open_probe,
    suspend_file_output,
)
from ortnorm.rewrites import Choices
from ortnorm.runtime import get_registered_backend, register
from ortnorm.session.imports import import_lock
from ortnorm.session.model_loader import ModelLoader, Outcome
from ortnorm.session.options import get_config_entry, get_data_directory, select_target
from ortnorm.session.overrides import find_overrides
from ortnorm.session.prepared import PreparedModel
from ortnorm.session.settings import Settings, create_settings

_WARNING_STACK_LEVEL = 4
"""The `stacklevel` that attributes a warning to the code that created the session."""


class _SessionLoader(ModelLoader):
    options: ort.SessionOptions

    def __init__(
        self,
        session: RuntimeSession,
        initialize_session: Callable[[], None],
        providers: Sequence[Any] | None,
        choices: Choices,
    ) -> None:
        self.session = session
        self.initialize_session = initialize_session
        self.providers = providers
        self.choices = choices
        self.caller_options = session._sess_options_initial
        self.options = self.caller_options or ort.SessionOptions()
        super().__init__(session._model_path or session._model_bytes or b"", get_data_directory(self.options))
        if self.options.optimized_model_filepath:
            self.cacheable_path = None

    def prepare_session(self) -> Settings:
        if get_config_entry(self.options, "session.set_denormal_as_zero") == "1":
            # Only the first session of a process applies this entry to the calling thread, so create one that has it
            # before any probe.
            copy_options(self.options)
        backend = get_registered_backend(self.options) or "native"
        register(self.options, backend)
        choices = self.choices
        if backend == "python":  # It has only float32 ops.
            choices = choices._replace(skipped=(*choices.skipped, "float16"))
        target = choices.target or select_target(self.options, self.providers, self._probe_providers)
        return create_settings(f"Python {ort.__version__}", choices, target, self.data_directory is not None)

    def accepts_cached_model(self, cached: PreparedModel) -> bool:
        return not (self.caller_options and find_overrides(cached.probes, self.caller_options))

    def load_original_model(self) -> None:
        self.session._sess_options = self.options
        self.initialize_session()

    def _initialize_from(self, model: bytes | Path) -> None:
        session = self.session
        # Other packages read these attributes, so they must refer to the original model outside this method.
        original_path = session._model_path
        original_bytes = session._model_bytes
        session._model_path = str(model) if isinstance(model, Path) else None
        session._model_bytes = None if isinstance(model, Path) else model
        session._sess_options = self.options
        try:
            self.initialize_session()
        finally:
            session._model_path = original_path
            session._model_bytes = original_bytes

    def _probe_providers(self) -> list[str]:
        with suspend_file_output(self.options):
            self._initialize_from(IDENTITY_MODEL)
        return self.session.get_providers()

    def compute_fingerprint(self) -> str:
        """The input shapes reflect any free dimension overrides."""
        input_shapes = [metadata.shape for metadata in self.session._inputs_meta]
        return str([self.options.graph_optimization_level, input_shapes])

    def load_prepared_model(self, prepared: PreparedModel) -> None:
        if not prepared.model:
            return
        if self.options.optimized_model_filepath and prepared.data_path:
            raise OrtnormError("the file at optimized_model_filepath would point at temporary weights")
        self._initialize_from(prepared.model)

        metadata_model = prepared.output_metadata_model
        if metadata_model and prepared.session_fingerprint not in ("", self.compute_fingerprint()):
            with import_lock:
                from ortnorm.session import preparing

            metadata_model = preparing.rebuild_output_metadata_model(self.source, self.options)
        if metadata_model:
            metadata_session = open_probe(metadata_model, create_unoptimized_options())
            self.session._ortnorm_metadata_session = metadata_session  # It owns the memory of the metadata.
            self.session._outputs_meta = metadata_session.get_outputs()


def initialize_optimized_session(
    session: RuntimeSession, initialize_session: Callable[[], None], providers: Sequence[Any] | None, choices: Choices
) -> Outcome:
    """Load the optimized model into `session`, or fall back to the original.

    `initialize_session` is ONNX Runtime's own loading step, which reads the model and the options from `session`.
    """
    outcome = _SessionLoader(session, initialize_session, providers, choices).load_model()
    if outcome.is_failure:
        warnings.warn(f"ortnorm {outcome.format_warning()}", RuntimeWarning, stacklevel=_WARNING_STACK_LEVEL)
    return outcome
