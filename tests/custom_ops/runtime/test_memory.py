"""Checks for out-of-bounds accesses and leaks, failed allocations, and tensors of more than 2³¹ elements."""

import ctypes
import itertools
import mmap
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime as ort
import pytest

from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.registry import OPS
from tests.support.native import (
    ALL_OPS,
    INSTRUCTION_SETS,
    create_op_model,
    create_session,
    evaluate_reference,
    get_feeds,
    is_bitwise_equal,
    list_op_cases,
    run_op,
    select_isa,
)
from tests.support.nodes import create_ones, create_random_node
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_linux

_PAGE_NOACCESS = 1
_PROT_NONE = 0


def _protect_page(address):
    page = ctypes.c_void_p(address)
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        old_protection = ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(page, size, _PAGE_NOACCESS, ctypes.byref(old_protection))
    else:
        assert ctypes.CDLL(None).mprotect(page, size, _PROT_NONE) == 0


def _copy_next_to_guard_page(array, is_guard_at_end):
    """Return a copy of `array` that is directly followed, or else preceded, by an inaccessible page."""
    data_page_count = (array.nbytes + mmap.PAGESIZE - 1) // mmap.PAGESIZE
    end_guard_offset = (1 + data_page_count) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end_guard_offset + mmap.PAGESIZE), np.uint8)
    _protect_page(memory.ctypes.data)
    _protect_page(memory.ctypes.data + end_guard_offset)
    start = end_guard_offset - array.nbytes if is_guard_at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _run_with_bound_buffers(session, inputs, outputs):
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for output, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


def _run_with_guard_pages(round_count):
    for seed, (round_index, op) in enumerate(itertools.product(range(round_count), ALL_OPS)):
        is_guard_at_end = round_index % 4 != 0
        node = create_random_node(op, seed)
        model = create_op_model(op, node, op.INPUTS)
        feeds = get_feeds(node, op.INPUTS)
        inputs = {name: _copy_next_to_guard_page(array, is_guard_at_end) for name, array in feeds.items()}
        for isa in INSTRUCTION_SETS:
            print(f"{op.__name__}, {seed=}, {isa=}", flush=True)  # After a crash, the last line identifies the case.
            with select_isa(isa):
                session = create_session(model)
            expected = session.run(None, feeds)
            actual = [_copy_next_to_guard_page(np.zeros_like(array), is_guard_at_end) for array in expected]
            _run_with_bound_buffers(session, inputs, actual)
            assert is_bitwise_equal(actual, expected), "the result depends on the addresses of the tensors"


@pytest.mark.exhaustive
def test_kernels_stay_within_bound_buffers():
    run_in_subprocess(_run_with_guard_pages, 32)


def _create_options_without_arena():
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    return options


def _run_without_arena(case_count):
    for op, seed, is_fed in list_op_cases(case_count):
        node = create_random_node(op, seed)
        fed_inputs = op.INPUTS if is_fed else ("x",)
        model = create_op_model(op, node, fed_inputs)
        create_session(model, options=_create_options_without_arena()).run(None, get_feeds(node, fed_inputs))


def _is_library_error(error):
    """Return whether a valgrind error has a stack frame in libortnorm."""
    # The op domain is allocated once and lives until the process exits.
    if error.findtext("kind") == "Leak_StillReachable":
        return False
    return any("libortnorm" in (frame_object.text or "") for frame_object in error.iter("obj"))


@pytest.mark.slow
def test_valgrind_reports_no_error(tmp_path):
    assert shutil.which("valgrind"), "this test needs valgrind"
    log_path = tmp_path / "valgrind.xml"
    wrapper = ["valgrind", "--xml=yes", f"--xml-file={log_path}", "--leak-check=full", "--error-limit=no"]
    run_in_subprocess(_run_without_arena, 150, wrapper=wrapper, PYTHONMALLOC="malloc")
    closing_tag = "</valgrindoutput>"
    root = ElementTree.fromstring(log_path.read_text().partition(closing_tag)[0] + closing_tag)
    assert root.findall("status")[-1].findtext("state") == "FINISHED"
    assert [ElementTree.tostring(error)[:1500] for error in root.iter("error") if _is_library_error(error)] == []


def _limit_address_space(free_bytes):
    import resource  # Windows has no such module.

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + free_bytes, resource.RLIM_INFINITY))


def _run_out_of_memory(allocation):
    """Make `allocation` fail in a session with an arena and in one without, and then run both on a small input."""
    if allocation == "output":
        op = InstanceNormAffine
        node = {"x": create_ones(1, 1, 4, 4), "pads": np.full(4, 30_000)}
        message = "alloc"
    else:
        op = NormConv
        node = {"x": create_ones(1, 4, 4, 1), "weight": create_ones(1, 1, 2500, 2500), "pads": np.full(4, 1250)}
        message = "NormConv: out of memory"
    small_feeds = {name: create_ones(1, 1, 1, 1) for name in node} | {"pads": np.zeros(4, np.int64)}
    model = create_op_model(op, node, op.INPUTS)
    arena_session = create_session(model, thread_count=1)
    no_arena_session = create_session(model, thread_count=1, options=_create_options_without_arena())
    if allocation == "output":
        # After a failed request, ONNX Runtime's arena extends itself by the largest region that fits under the limit.
        # It may then fail to allocate that region's chunk table, depending on how much address space malloc has
        # reserved. This run gives the arena a region, so that the last run needs no extension.
        arena_session.run(None, small_feeds)

    _limit_address_space(free_bytes=200 * 2**20)
    for session in no_arena_session, arena_session:
        with pytest.raises(Exception, match=message):
            session.run(None, node)
        assert session.run(None, small_feeds)[0].shape == (1, 1, 1, 1)


@pytest.mark.parametrize("allocation", ["output", "scratch"])
@needs_linux
def test_a_failed_allocation_is_an_error_that_the_session_survives(allocation):
    run_in_subprocess(_run_out_of_memory, allocation)


def _run_huge_norm(op_name, layout):
    op = OPS[op_name]
    length = 2**25 + 5
    if layout == "NCHW":
        spatial_axis = 2
        x = np.empty((1, 64, length), np.float32)
    else:
        spatial_axis = 1
        x = np.empty((1, length, 64), np.float32)
    assert x.size > 2**31
    pixel = np.expand_dims(np.random.default_rng(0).standard_normal((1, 64), np.float32), spatial_axis)
    x[...] = pixel
    # The last pixel must differ from the one that an overflowed 32-bit index would read.
    np.moveaxis(x, spatial_axis, 0)[-1] *= 3
    node = {"x": x, "data_format": layout}
    [y] = run_op(op, node)

    end_indices = [0, 1, -2, -1]
    x_ends = x.take(end_indices, spatial_axis)
    if op is LayerNormAffine:
        [expected] = evaluate_reference(op, node | {"x": x_ends})
    else:
        mean = pixel * (1 + 2 / length)
        variance = 4 * pixel.astype(np.float64) ** 2 / length
        expected = (x_ends - mean).astype(np.float64) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(y.take(end_indices, spatial_axis), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("op", [InstanceNormAffine, LayerNormAffine])
def test_norm_handles_more_than_2_to_the_31_elements(op, layout):
    run_in_subprocess(_run_huge_norm, op.__name__, layout)
