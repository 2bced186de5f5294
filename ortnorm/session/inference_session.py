"""A drop-in InferenceSession that optimizes the model and registers the custom ops."""

import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import onnxruntime as ort

from ortnorm.probing import PlainSession
from ortnorm.report import Report
from ortnorm.rewrites import MaskedOutputs, PrecisionName, Target, validate_choices
from ortnorm.session.imports import hide_program_modules
from ortnorm.session.loading import initialize_optimized_session


class InferenceSession(PlainSession):
    """An `onnxruntime.InferenceSession` that optimizes its model, or loads the original if that fails.

    It takes the arguments of its base class, and `target`, `skip`, `masked_outputs` and `precision` as in `optimize`.
    By default the providers determine the target.
    """

    report: Report | None = None
    """The optimizer's report, or None if the model could not be optimized."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        target: Target | None = None,
        skip: Collection[str] = (),
        masked_outputs: MaskedOutputs = "keep",
        precision: PrecisionName = "float32",
        **kwargs: Any,
    ) -> None:
        self._choices = validate_choices(target, skip, masked_outputs, precision)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def _create_inference_session(self, providers: Sequence[Any] | None, *args: Any, **kwargs: Any) -> None:
        """Load the model. The base class calls this from its constructor, and again whenever the providers change."""
        initialize_session = partial(super()._create_inference_session, providers, *args, **kwargs)
        with hide_program_modules():
            self.report = initialize_optimized_session(self, initialize_session, providers, self._choices).report
