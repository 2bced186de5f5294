"""The optimizer settings for one session. Like all that a cache hit needs, this module is quick to import."""

import platform
import sys
from functools import cache
from typing import NamedTuple

from ortnorm.rewrites import Choices
from ortnorm.runtime import resolve_target


class Settings(NamedTuple):
    """Everything that the optimized model depends on, except the original model and ortnorm's own source."""

    runtime: str
    """The host and its version of ONNX Runtime."""
    choices: Choices
    """Its target is not None."""
    has_float16_convs: bool
    inlines_weights: bool
    """Whether the optimized model must have no external data."""


@cache
def has_float16_convs() -> bool:
    """Return whether ONNX Runtime has float16 Conv kernels.

    It has them on Arm processors with the half-precision extension, except in its builds for Apple.
    """
    if sys.platform == "darwin" or platform.machine().lower() not in ("aarch64", "arm64"):
        return False
    import numpy as np

    features = np.show_config("dicts").get("SIMD Extensions", {})
    return "ASIMDHP" in [*features.get("baseline", ()), *features.get("found", ())]


def create_settings(runtime: str, choices: Choices, default_target: str, inlines_weights: bool) -> Settings:
    target = resolve_target(choices.target or default_target)
    return Settings(runtime, choices._replace(target=target), has_float16_convs(), inlines_weights)
