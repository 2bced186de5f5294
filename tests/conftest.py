import os
import subprocess
import sys
import uuid

import pytest

from tests.support.native import INSTRUCTION_SETS
from tests.support.systems import HAS_SOURCE, ROOT

_NEEDS_SOURCE = [
    "custom_ops/dsl",
    "custom_ops/microkernels",
    "custom_ops/primitives",
    "custom_ops/runtime/test_c_api.py",
    "custom_ops/test_build.py",
    "test_apps.py",
    "test_docs.py",
    "test_scaling.py",
]
collect_ignore = [] if HAS_SOURCE else _NEEDS_SOURCE


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=100, help="The number of random cases in each property test.")


def pytest_sessionstart(session):
    """Never test a stale library. The build does nothing if the sources have not changed."""
    if HAS_SOURCE and "PYTEST_XDIST_WORKER" not in os.environ:
        subprocess.run([sys.executable, "-m", "custom_ops.build"], cwd=ROOT, check=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("python_backend") and sys.version_info >= (3, 14):
        pytest.skip("onnxruntime-extensions has no build for this Python")


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Each code path that this processor can run."""
    monkeypatch.setenv("ORTNORM_ISA", request.param)


@pytest.fixture(autouse=True)
def private_cache(request, monkeypatch, tmp_path_factory):
    """No test sees another's optimized models, or fills the user's cache. The zoo's downloads are worth keeping."""
    if request.node.get_closest_marker("zoo"):
        monkeypatch.setenv("ORTNORM_NO_CACHE", "1")
    else:
        monkeypatch.delenv("ORTNORM_NO_CACHE", raising=False)
        monkeypatch.setenv("ORTNORM_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))
