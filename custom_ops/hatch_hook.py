"""Builds the library into the wheel, on the platforms that have one."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ROOT = Path(__file__).parents[1]
_OLDEST_PYTHON = (3, 13)


def _require_supported_python() -> None:
    """Fail early. An installer would notice an unsupported Python only after the kernels are compiled."""
    newest = (_ROOT / ".python-version").read_text().strip()
    if not _OLDEST_PYTHON <= sys.version_info[:2] <= tuple(map(int, newest.split("."))):
        version = f"{sys.version_info[0]}.{sys.version_info[1]}"
        cause = "ortnorm does not support" if sys.version_info < _OLDEST_PYTHON else "ONNX Runtime has no build for"
        raise SystemExit(
            f"{cause} Python {version}. Use Python {newest}, which `. ./activate.sh` in the clone sets up."
        )


_require_supported_python()  # Before the import below, which an older Python cannot parse.
sys.path.insert(0, str(_ROOT))

from custom_ops.platform.targets import find_requested_platform  # noqa: E402


class LibraryHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Other platforms may have no compilers to install."""
        return self.config["compilers"] if find_requested_platform() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not (platform := find_requested_platform()):
            return
        subprocess.run([sys.executable, "-m", "custom_ops.build"], cwd=self.root, check=True)
        # The library needs no Python, so one wheel serves every version.
        build_data["tag"] = f"py3-none-{platform.wheel_tag}"
        build_data["pure_python"] = False
        if version != "editable":
            from custom_ops.build import get_library_path

            for name in platform.library_names:
                build_data["force_include"][str(get_library_path().with_name(name))] = f"ortnorm/{name}"
