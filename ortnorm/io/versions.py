"""Probes which IR versions and opsets the installed ONNX Runtime supports."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial

import onnx
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from ortnorm.errors import OrtnormError
from ortnorm.io.traversal import iter_opset_imports
from ortnorm.probing import create_unoptimized_options, open_probe
from ortnorm.small_models import serialize_identity_model

_MAX_INT32 = 2**31 - 1


def check_versions(proto: onnx.ModelProto) -> None:
    if not proto.opset_import or proto.ir_version < 1:
        raise OrtnormError("is truncated or incomplete: it declares no opset or no IR version")
    _check_version("IR version", proto.ir_version, lambda ir_version: is_supported_by_runtime("", 13, ir_version))
    for opset in iter_opset_imports(proto):
        if isinstance(opset.domain, bytes):
            raise OrtnormError("is corrupt: an opset's domain is not UTF-8")
        _check_version(f"{opset.domain} opset".lstrip(), opset.version, partial(is_supported_by_runtime, opset.domain))


def _check_version(label: str, version: int, is_supported: Callable[[int], bool]) -> None:
    clamped_version = min(version, _MAX_INT32)  # ONNX Runtime would truncate a larger version to 32 bits.
    if not is_supported(clamped_version):
        # Versions start at 1, so the index of the first unsupported one equals the last supported one.
        max_version = bisect_left(range(1, clamped_version), True, key=lambda candidate: not is_supported(candidate))
        raise OrtnormError(
            f"uses {label} {version}, but onnxruntime {ort.__version__} supports up to {max_version}; "
            "upgrade onnxruntime or export for an older version"
        )


@lru_cache(maxsize=256)
def is_supported_by_runtime(domain: str, opset: int, ir_version: int = 7) -> bool:
    try:
        open_probe(serialize_identity_model({domain: opset}, ir_version), create_unoptimized_options())
    except (Fail, InvalidArgument):
        return False
    return True
