"""The wheel of each platform, and installing."""

import functools
import hashlib
import os
import shutil
import struct
import subprocess
import sys
import zipfile

import capstone
import lief
import pytest

from custom_ops.build import CACHE_DIRECTORY
from custom_ops.platform.targets import NO_PLATFORM, PLATFORM_VARIABLE, PLATFORMS, find_host_platform
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME
from tests.support.programs import run_program
from tests.support.systems import ROOT

pytestmark = pytest.mark.slow

MACOS = "macosx_arm64"
WINDOWS = "win_amd64"
NO_OPERATION = b"\x90"
HOST = next(name for name, platform in PLATFORMS.items() if platform == find_host_platform())
SYSTEM_LIBRARIES = {
    "linux": ("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "ld-linux"),
    "windows": ("KERNEL32.dll", "api-ms-win-crt-"),
    "macos": ("/usr/lib/libSystem.B.dylib", "@rpath/libortnorm.dylib"),
}


def extract_source_archive(directory):
    """Return the root of the sdist, with the checkout's build cache. That is used only if the sdist is complete."""
    run_program(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", directory, ROOT)
    [archive] = directory.glob("*.tar.gz")
    shutil.unpack_archive(archive, directory, filter="data")
    root = directory / archive.name.removesuffix(".tar.gz")
    if CACHE_DIRECTORY.exists():
        shutil.copytree(CACHE_DIRECTORY, root / CACHE_DIRECTORY.relative_to(ROOT))
    return root


@pytest.fixture(scope="module")
def get_wheel(tmp_path_factory):
    @functools.cache
    def build_wheel(name):
        """The macOS wheel is built from the sdist, in isolation. The others reuse the checkout's libraries."""
        directory = tmp_path_factory.mktemp(name)
        arguments = [extract_source_archive(directory)] if name == MACOS else ["--no-isolation", ROOT]
        environment = os.environ | {PLATFORM_VARIABLE: name}
        run_program(sys.executable, "-m", "build", "--wheel", "-o", directory, *arguments, env=environment)
        [wheel] = directory.glob("*.whl")
        return wheel

    return build_wheel


def read_library(wheel, name):
    return zipfile.ZipFile(wheel).read(f"ortnorm/{PLATFORMS[name].library_name}")


@pytest.mark.parametrize("name", PLATFORMS)
def test_a_wheel_has_its_libraries_and_the_package_data(get_wheel, name):
    platform = PLATFORMS[name]
    names = zipfile.ZipFile(get_wheel(name)).namelist()
    assert get_wheel(name).name.endswith(f"-py3-none-{platform.wheel_tag}.whl")
    assert {"ortnorm/py.typed", "ortnorm/tools/zoo/report.html.jinja"} <= set(names)
    libraries = {entry for entry in names if entry.endswith((".so", ".dll", ".dylib"))}
    assert libraries == {f"ortnorm/{library}" for library in platform.library_names}
    assert any(entry.endswith("licenses/LICENSE") for entry in names)
    assert all(entry.startswith("ortnorm") for entry in names)


@pytest.mark.parametrize("name", PLATFORMS)
def test_a_library_exports_one_function_and_needs_only_the_system(get_wheel, name):
    binary = lief.parse(read_library(get_wheel(name), name))
    assert binary.abstract.header.architecture.name == ("ARM64" if name.endswith(("arm64", "aarch64")) else "X86_64")
    exported = {entry.name.lstrip("_") for entry in binary.exported_functions}
    assert exported - {"mh_dylib_header", "dso_handle"} == {"RegisterCustomOps"}
    assert all(
        getattr(entry, "name", entry).startswith(SYSTEM_LIBRARIES[PLATFORMS[name].system]) for entry in binary.libraries
    )


@pytest.mark.parametrize("name", [name for name, platform in PLATFORMS.items() if platform.has_preload_library])
def test_a_preload_library_exports_one_function(get_wheel, name):
    binary = lief.parse(zipfile.ZipFile(get_wheel(name)).read(f"ortnorm/{PRELOAD_LIBRARY_NAME}"))
    assert {entry.name for entry in binary.exported_functions} == {"OrtGetApiBase"}
    assert all(library.startswith(SYSTEM_LIBRARIES["linux"]) for library in binary.libraries)


def test_the_macos_library_binds_its_imports_to_the_system(get_wheel):
    """An import that the linker had not resolved would be looked up at run time."""
    binary = lief.parse(read_library(get_wheel(MACOS), MACOS))
    assert {entry.library.name for entry in binary.bindings} == {"/usr/lib/libSystem.B.dylib"}


def test_the_macos_library_is_signed(get_wheel):
    """Apple silicon runs no code without a digest of each page."""
    content = read_library(get_wheel(MACOS), MACOS)
    start = lief.parse(content).code_signature.data_offset
    magic, _, _, kind, offset = struct.unpack_from(">5I", content, start)
    assert (magic, kind) == (0xFADE0CC0, 0)
    magic, _, _, flags, digests, _, _, pages, limit, *sizes = struct.unpack_from(">9I4B", content, start + offset)
    is_ad_hoc = flags & 2
    page = 1 << sizes[3]
    assert magic == 0xFADE0C02 and is_ad_hoc and limit == start
    expected = b"".join(
        hashlib.sha256(content[:limit][position : position + page]).digest() for position in range(0, limit, page)
    )
    assert content[start + offset + digests :][: 32 * pages] == expected


def test_each_function_of_the_windows_library_that_calls_another_has_an_unwind_table(get_wheel):
    binary = lief.PE.parse(read_library(get_wheel(WINDOWS), WINDOWS), lief.PE.ParserConfig.all)
    text = binary.get_section(".text")
    uncovered_code = bytearray(text.content[: text.virtual_size])
    for function in binary.exceptions:
        start = function.rva_start - text.virtual_address
        uncovered_code[start : start + function.size] = NO_OPERATION * function.size
    disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    disassembler.skipdata = True
    instructions = disassembler.disasm_lite(bytes(uncovered_code), text.virtual_address)
    assert [hex(address) for address, _, mnemonic, _ in instructions if mnemonic == "call"] == []


@pytest.mark.parametrize("version", [(3, 12), (3, 15)])
def test_the_build_refuses_an_unusable_python_at_once(version):
    code = f"import sys, hatchling.build; sys.version_info = {version}; hatchling.build.get_requires_for_build_wheel()"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 1 and f"Python 3.{version[1]}. Use Python 3.14" in process.stderr


def install_package(package, directory, **environment):
    run_program(sys.executable, "-m", "venv", directory)
    run_program(
        directory / "bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        package,
        cwd=directory,
        env=os.environ | environment,
    )
    assert b"numba" not in run_program(directory / "bin/pip", "list")
    return directory / "bin/ortnorm"


def test_the_wheel_runs_the_demo_with_no_numba(get_wheel, tmp_path):
    assert b"NormConv" in run_program(install_package(get_wheel(HOST), tmp_path), "demo", cwd=tmp_path)


def test_a_clone_installs_on_a_platform_that_has_no_library(tmp_path):
    command = install_package(f"git+file://{ROOT}", tmp_path, **{PLATFORM_VARIABLE: NO_PLATFORM})
    output = run_program(command, "demo", cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output.count("no library for this platform") == 1 and "-> InstanceNormalization" in output
