"""Makes every `onnxruntime.InferenceSession` optimize its model.

The patch replaces a method of the class itself, so it also covers subclasses and modules that have imported the class.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ortnorm.report import Report
from ortnorm.rewrites import Choices, MaskedOutputs, PrecisionName, Target, validate_choices
from ortnorm.session.imports import hide_program_modules, import_lock

if TYPE_CHECKING:
    from ortnorm.probing import RuntimeSession
    from ortnorm.session.model_loader import Outcome

_active_patches: list["Patch"] = []
_original_method: Any = None
"""ONNX Runtime's own `_create_inference_session`, once the first patch has replaced it."""


class Patch:
    """A patch that is active from its construction until `undo`. If several are active, the latest one applies."""

    def __init__(self, choices: Choices) -> None:
        global _original_method
        # `probing.RuntimeSession` cannot be used, because this may run while `probing` is importing onnxruntime.
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        self.choices = choices
        # The original is never restored, because other code may wrap the replacement. With no active patch, the
        # replacement only calls the original.
        if _original_method is None:
            _original_method = InferenceSession._create_inference_session
            InferenceSession._create_inference_session = _create_inference_session
        _active_patches.append(self)

    def on_session_created(self, session: "RuntimeSession", outcome: "Outcome") -> None:
        """Subclasses override this hook to observe each patched session."""

    def undo(self) -> None:
        """Deactivate the patch, if it is active. Existing sessions remain optimized."""
        if self in _active_patches:
            _active_patches.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(
    *,
    target: Target | None = None,
    skip: Collection[str] = (),
    masked_outputs: MaskedOutputs = "keep",
    precision: PrecisionName = "float32",
) -> Patch:
    """Optimize the model of each session that is created from now on, as `ortnorm.InferenceSession` would."""
    return Patch(validate_choices(target, skip, masked_outputs, precision))


def _create_inference_session(
    session: "RuntimeSession", providers: Sequence[Any] | None, *args: Any, **kwargs: Any
) -> None:
    initialize_session = partial(_original_method, session, providers, *args, **kwargs)
    patches = list(_active_patches)
    if not patches or getattr(session, "is_never_patched", False):
        initialize_session()
        return

    with hide_program_modules():
        with import_lock:
            from ortnorm.session.loading import initialize_optimized_session
            from ortnorm.session.model_loader import SAVES_MODEL_REASON, Outcome

        if getattr(session._sess_options, "optimized_model_filepath", ""):
            initialize_session()
            outcome = Outcome(None, SAVES_MODEL_REASON)
        else:
            outcome = initialize_optimized_session(session, initialize_session, providers, patches[-1].choices)
            # A subclass may have an unrelated attribute named `report`.
            if isinstance(getattr(session, "report", None), Report | None):
                session.report = outcome.report
        for active_patch in patches:
            active_patch.on_session_created(session, outcome)
