"""Reads the data directory and the target from a Python session's options and providers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortnorm.preload_protocol import DATA_DIRECTORY_ENTRY
from ortnorm.probing import CPU_PROVIDER

_REMOTE_PROVIDER = "AzureExecutionProvider"
"""This provider only calls remote endpoints, so it is ignored, although the default wheel lists it first."""


def get_config_entry(options: ort.SessionOptions, key: str) -> str | None:
    with suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def get_data_directory(options: ort.SessionOptions) -> Path | None:
    directory = get_config_entry(options, DATA_DIRECTORY_ENTRY)
    return Path(directory) if directory else None


def _is_cpu_first(providers: Sequence[Any]) -> bool:
    names = (provider[0] if isinstance(provider, tuple) else provider for provider in providers)
    return next((name for name in names if name != _REMOTE_PROVIDER), CPU_PROVIDER) == CPU_PROVIDER


def select_target(
    options: ort.SessionOptions, providers: Sequence[Any] | None, probe_providers: Callable[[], Sequence[str]]
) -> str:
    """Return "ortnorm" if the CPU provider has the highest priority, and "onnx" otherwise.

    The custom ops run on the CPU, so they would move the norms off any provider with a higher priority.
    `probe_providers` returns the providers that a session actually loads. It is needed because a listed provider may
    fail to load, and because the providers in `options` cannot be read.
    """
    requests_cpu_first = _is_cpu_first(providers) if providers else not options.has_providers()
    if requests_cpu_first:
        return "ortnorm"
    if get_config_entry(options, "ep.context_enable") == "1":  # The probe would write the context file.
        return "onnx"
    return "ortnorm" if _is_cpu_first(probe_providers()) else "onnx"
