"""An optimized model with everything that its session needs, from either the optimizer or the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ortnorm.report import Report


class OverrideProbes(NamedTuple):
    """Serialized models with which `overrides.py` queries options. A field is empty if its probe is unnecessary."""

    constants: bytes
    """A model that outputs a sentinel under the name of each constant of the original model."""
    external_data: bytes
    """A model whose external data file does not exist. It is needed only if the original has external data."""


@dataclass(frozen=True)
class PreparedModel:
    report: Report
    model: bytes | Path | None
    """The optimized model, or None if nothing was fused."""
    data_path: Path | None
    """The external data file of `model`, if it has one."""
    probes: OverrideProbes
    output_metadata_model: bytes
    """A model without nodes, which declares the output shapes that ONNX Runtime infers for the original. ONNX Runtime
    cannot infer them through the custom ops. This is empty if the original declares static shapes for all outputs."""
    session_fingerprint: str = ""
    """The session properties that `output_metadata_model` depends on. This is set only in a cache entry."""
