"""The platforms that the library is built for. The package build imports this before it has installed any compiler."""

import os
from typing import NamedTuple

from packaging.tags import platform_tags

from ortnorm.planning.tuning import Isa
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME
from ortnorm.runtime import LIBRARY_NAMES

PLATFORM_VARIABLE = "ORTNORM_BUILD_PLATFORM"
NO_PLATFORM = "any"
"""The value of PLATFORM_VARIABLE for the wheel without a library."""


class InstructionSet(NamedTuple):
    name: str
    """The value of ORTNORM_ISA."""
    isa: Isa
    llvm_cpu: str
    llvm_features: str


class Architecture(NamedTuple):
    instruction_sets: tuple[InstructionSet, ...]
    """From the least capable to the most capable."""
    store_fence: str
    """The LLVM instruction that orders non-temporal stores before later stores."""
    optimization_triple: str
    """The kernels are optimized once for this triple, and then compiled for each operating system."""


X86 = Architecture(
    instruction_sets=(
        InstructionSet("baseline", Isa.SSE2, "x86-64", ""),
        InstructionSet("avx2", Isa.AVX2, "x86-64-v3", "+prfchw"),
        # Only the int16 GEMM has VNNI instructions, and it runs only if the processor has them.
        InstructionSet("avx512", Isa.AVX512, "x86-64-v4", "+prfchw,-prefer-256-bit,+avx512vnni,+fast-dpwssd"),
    ),
    store_fence="call void @llvm.x86.sse.sfence()",
    optimization_triple="x86_64-unknown-linux-gnu",
)
ARM = Architecture(
    instruction_sets=(InstructionSet("baseline", Isa.NEON, "generic", "+neon"),),
    store_fence="fence release",
    optimization_triple="aarch64-unknown-linux-gnu",
)

_LINK_OPTIONS = {
    # The link must fail on an undefined symbol, such as one of Python's. Only this linker needs an option for that.
    "linux": ["-Wl,-z,defs,-z,nodelete", "-Wl,-soname,{name}", "-lpthread", "-ldl"],
    "windows": [],
    "macos": ["-Wl,-install_name,@rpath/{name}"],
}


class Platform(NamedTuple):
    system: str
    architecture: Architecture
    wheel_tag: str
    llvm_triple: str
    zig_target: str

    @property
    def library_name(self) -> str:
        return LIBRARY_NAMES[self.system]

    @property
    def has_preload_library(self) -> bool:
        return self.system == "linux"

    @property
    def library_names(self) -> list[str]:
        return [self.library_name, PRELOAD_LIBRARY_NAME] if self.has_preload_library else [self.library_name]

    def list_zig_options(self, library_name: str) -> list[str]:
        link_options = [option.format(name=library_name) for option in _LINK_OPTIONS[self.system]]
        return ["-shared", "-O2", "-Wno-override-module", "-target", self.zig_target, *link_options]


PLATFORMS = {
    "linux_x86_64": Platform(
        "linux", X86, "manylinux_2_17_x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17"
    ),
    "linux_aarch64": Platform(
        "linux", ARM, "manylinux_2_17_aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17"
    ),
    "win_amd64": Platform("windows", X86, "win_amd64", "x86_64-unknown-windows-gnu", "x86_64-windows-gnu"),
    "macosx_arm64": Platform("macos", ARM, "macosx_13_0_arm64", "arm64-apple-macosx13.0.0", "aarch64-macos.13.0"),
}


def find_host_platform() -> Platform | None:
    """Return the platform whose wheel this Python would install."""
    tags = set(platform_tags())
    return next((platform for platform in PLATFORMS.values() if platform.wheel_tag in tags), None)


def find_requested_platform() -> Platform | None:
    """Return the platform to build for, or None if it has no library."""
    name = os.environ.get(PLATFORM_VARIABLE)
    if name and name not in (*PLATFORMS, NO_PLATFORM):
        raise SystemExit(f"{PLATFORM_VARIABLE} must be one of {', '.join([*PLATFORMS, NO_PLATFORM])}, not {name!r}")
    return PLATFORMS.get(name) if name else find_host_platform()


def get_target() -> Platform:
    if platform := find_requested_platform():
        return platform
    raise SystemExit(f"ortnorm has a library for {', '.join(PLATFORMS)} only")
