"""Compiles the kernels to one shared library: `python -m custom_ops.build`.

The library has two parts, which Zig links:

- The *kernel code* depends on no operating system. Numba compiles it once, LLVM optimizes it once for each instruction
  set, and both results are cached in `build/cache`. Another platform then needs only code generation.
- The *host code* registers the ops and owns all global state. It is small, and is compiled for each platform.

On Linux, the preload library is compiled like the host code and linked on its own.

Each step runs in a process of its own, which imports the compilers only if it has work to do.
"""

import gc
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from custom_ops.platform.targets import InstructionSet, find_host_platform, get_target
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME

ROOT = Path(__file__).parent.parent
CACHE_DIRECTORY = ROOT / "build" / "cache"


def get_library_path() -> Path:
    """The package directory holds only the library that this machine can load."""
    target = get_target()
    directory = ROOT / "ortnorm" if target == find_host_platform() else ROOT / "build" / target.wheel_tag
    return directory / target.library_name


@cache
def _compute_source_digest() -> str:
    packages = "custom_ops", "ortnorm/schemas", "ortnorm/planning"
    sources = [ROOT / "ortnorm/runtime.py", ROOT / "ortnorm/preload_protocol.py"]
    sources += [path for package in packages for path in (ROOT / package).rglob("*.py")]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()[:32]


def _get_stamp() -> str:
    return f"{get_target().llvm_triple} {_compute_source_digest()}"


def _read_or_create(name: str, create: Callable[[], bytes]) -> bytes:
    """Cache the result of `create` for these sources, and delete what was cached for others."""
    path = CACHE_DIRECTORY / f"{name}.{_compute_source_digest()}"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        content = create()
        for stale in set(CACHE_DIRECTORY.glob(f"{name}.*")) - {path}:
            stale.unlink(missing_ok=True)
        with tempfile.NamedTemporaryFile(dir=CACHE_DIRECTORY, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    return path.read_bytes()


def _generate_kernel_ir() -> bytes:
    from custom_ops.dsl.collect import generate_llvm_ir
    from custom_ops.runtime.dispatch import export_kernel_functions

    return generate_llvm_ir(export_kernel_functions).encode()


def _optimize_kernels(source: bytes, instruction_set: InstructionSet) -> bytes:
    from custom_ops import codegen
    from custom_ops.runtime.context import KERNEL_ENTRY_SYMBOL

    module = codegen.parse_module(source.decode(), instruction_set)
    entry = module.get_function(KERNEL_ENTRY_SYMBOL)
    entry.name = f"{KERNEL_ENTRY_SYMBOL}_{instruction_set.name}"
    entry.visibility = "hidden"
    machine = codegen.create_target_machine(get_target().architecture.optimization_triple, instruction_set)
    codegen.optimize_module(module, machine, [entry.name], speed_level=3)
    return module.as_bitcode()


def _compile_kernels(source: bytes, directory: Path, instruction_set: InstructionSet) -> Path:
    from llvmlite import binding as llvm

    from custom_ops import codegen

    name = f"kernels-{instruction_set.isa.name.lower()}"
    module = llvm.parse_bitcode(_read_or_create(name, partial(_optimize_kernels, source, instruction_set)))
    machine = codegen.create_target_machine(get_target().llvm_triple, instruction_set)
    codegen.set_target(module, machine)
    path = directory / f"{name}.o"
    path.write_bytes(machine.emit_object(module))
    return path


def _compile_platform_code(
    root: Callable[[int], None], exported_symbol: str, hidden_symbols: list[str], path: Path
) -> Path:
    """Write bitcode for Zig to finish. It has inline assembly, which llvmlite can emit only for its own processor."""
    from custom_ops import codegen
    from custom_ops.dsl.collect import generate_llvm_ir

    baseline = get_target().architecture.instruction_sets[0]
    module = codegen.parse_module(generate_llvm_ir(root), baseline)
    for symbol in hidden_symbols:
        module.get_function(symbol).visibility = "hidden"
    if get_target().system == "windows":
        module.get_function(exported_symbol).storage_class = "dllexport"
    machine = codegen.create_target_machine(get_target().llvm_triple, baseline)
    codegen.optimize_module(module, machine, [exported_symbol, *hidden_symbols], speed_level=2)
    path.write_bytes(module.as_bitcode())
    return path


def _compile_host_code(directory: Path) -> Path:
    from custom_ops.runtime.context import ACQUIRE_SCRATCHPAD_SYMBOL, RELEASE_SCRATCHPAD_SYMBOL
    from custom_ops.runtime.library import REGISTER_SYMBOL, export_host_functions

    hidden_symbols = [ACQUIRE_SCRATCHPAD_SYMBOL, RELEASE_SCRATCHPAD_SYMBOL]
    return _compile_platform_code(export_host_functions, REGISTER_SYMBOL, hidden_symbols, directory / "host.bc")


def _link_library(output: Path, *inputs: Path) -> None:
    options = get_target().list_zig_options(output.name)
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *options, *map(str, inputs), "-o", str(output)], check=True)


def _build_preload_library(directory: Path) -> None:
    if get_target().has_preload_library:
        from custom_ops.preload.library import API_BASE_SYMBOL, export_preload_functions

        bitcode = _compile_platform_code(export_preload_functions, API_BASE_SYMBOL, [], directory / "preload.bc")
        _link_library(directory / PRELOAD_LIBRARY_NAME, bitcode)


def _warm_up_linker(directory: Path) -> None:
    """Zig's first link compiles its runtime libraries. That can overlap with Numba, which uses one thread."""
    (directory / "empty.c").touch()
    _link_library(directory / f"empty-{get_target().library_name}", directory / "empty.c")


def build_library(library: Path) -> None:
    stamp = _get_stamp()
    instruction_sets = get_target().architecture.instruction_sets
    library.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=library.parent) as temporary,
        # Numba keeps most of what it allocates, so garbage collection would only cost time.
        ProcessPoolExecutor(len(instruction_sets) + 3, initializer=gc.disable, max_tasks_per_child=1) as pool,
    ):
        directory = Path(temporary)
        warm_up = pool.submit(_warm_up_linker, directory)
        host_code = pool.submit(_compile_host_code, directory)
        preload_library = pool.submit(_build_preload_library, directory)
        source = pool.submit(_read_or_create, "kernels", _generate_kernel_ir).result()
        objects = list(pool.map(partial(_compile_kernels, source, directory), instruction_sets))
        warm_up.result()
        _link_library(directory / library.name, *objects, host_code.result())
        preload_library.result()
        for name in get_target().library_names:
            (directory / name).replace(library.with_name(name))
    library.with_suffix(".source").write_text(stamp)


def is_current(library: Path) -> bool:
    stamp_path = library.with_suffix(".source")
    has_libraries = all(library.with_name(name).exists() for name in get_target().library_names)
    return has_libraries and stamp_path.exists() and stamp_path.read_text() == _get_stamp()


if __name__ == "__main__" and not is_current(get_library_path()):
    build_library(get_library_path())
