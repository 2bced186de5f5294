"""Tests the AVX-512 kernels under the Bochs emulator, for machines that lack AVX-512.

Python would be too slow there. So the C example runs one model, which compares each node with its reference output.
"""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortnorm
from ortnorm.schemas.dtypes import FLOAT16_BINDING
from ortnorm.schemas.fused_attention import FusedAttention
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.packed_weights import WeightFormat, pack_weights
from tests.support.layers import LAYERS, Layer, create_conv_node
from tests.support.native import ALL_OPS, create_op_model, evaluate_reference
from tests.support.nodes import create_random_node
from tests.support.programs import compile_c, run_program
from tests.support.systems import ROOT

pytestmark = pytest.mark.bochs

_CASES_PER_OP = 8
_CASES_PER_CONV_OP = 24
_MAX_INPUT_SIZE = 60_000
_SCALED_INT16_OPS = (Linear, FusedAttention)
_INIT_SCRIPT = """#!/busybox sh
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
export ORT_DISABLE_TELEMETRY=1
run_model() { /busybox head -c 4 /zero | LD_LIBRARY_PATH=/ /program /libortnorm.so "$1"; }
echo mismatch_counts $(run_model /cases.onnx | /busybox od -An -v -td4)
for isa in avx2 avx512; do
    read start_time _ </proc/uptime
    ORTNORM_ISA=$isa run_model /benchmark.onnx >/output
    read end_time _ </proc/uptime
    echo $isa $start_time $end_time
done
/busybox sleep 1
/busybox poweroff -f
"""
# Adding the model input `zero` to `x` prevents ONNX Runtime from constant-folding the op.
_INPUT_NODES = """
    x_float32 = Cast <to = 1> (x)
    sum = Add (x_float32, zero)
    op_input = CastLike (sum, x)
"""
_COMPARISON_NODES = """
    actual = Cast <to = 1> (op_output)
    difference = Sub (actual, expected)
    error = Abs (difference)
    is_match = LessOrEqual (error, tolerance)
    is_mismatch = Not (is_match)
    mismatches = Cast <to = 6> (is_mismatch)
    scalar_count = ReduceSum <keepdims = 0> (mismatches)
    shape = Constant <value = int64[1] {1}> ()
    mismatch_count = Reshape (scalar_count, shape)
"""


def _parse_nodes(text):
    return onnx.parser.parse_graph(f"g () => () {{ {text} }}").node


def _create_comparison_graph(op, node, expected):
    """Return a graph whose value `mismatch_count` counts the elements of the first output that miss `expected`."""
    scale = 2 * max(1, np.abs(expected).max()) if issubclass(op, NormConv) else 1 + np.abs(expected)
    tolerance = (2**-10 if node["x"].dtype == np.float16 else 1e-5) * scale
    if op in _SCALED_INT16_OPS and node.get("precision") == "int16":
        tolerance = 2e-3 * np.abs(expected).max()
    op_graph = onnx.load_from_string(create_op_model(op, node, fed_inputs=())).graph
    [op_node] = op_graph.node
    op_node.input[0] = "op_input"
    op_node.output[0] = "op_output"
    nodes = [*_parse_nodes(_INPUT_NODES), op_node, *_parse_nodes(_COMPARISON_NODES)]
    initializers = [
        *op_graph.initializer,
        numpy_helper.from_array(np.asarray(expected, np.float32), "expected"),
        numpy_helper.from_array(np.asarray(tolerance, np.float32), "tolerance"),
    ]
    return helper.make_graph(nodes, "case", [], [], initializers)


def _merge_graphs(graphs):
    """Return a serialized model that outputs the `mismatch_count` of every graph. It renames the graphs' values."""
    nodes = []
    initializers = []
    for index, graph in enumerate(graphs):
        for node in graph.node:
            for names in node.input, node.output:
                names[:] = [name if name in ("", "zero") else f"case{index}_{name}" for name in names]
        for initializer in graph.initializer:
            initializer.name = f"case{index}_{initializer.name}"
        nodes.extend(graph.node)
        initializers.extend(graph.initializer)
    count_names = [f"case{index}_mismatch_count" for index in range(len(graphs))]
    nodes.append(helper.make_node("Concat", count_names, ["mismatch_counts"], axis=0))
    inputs = [helper.make_tensor_value_info("zero", TensorProto.FLOAT, [1])]
    outputs = [onnx.ValueInfoProto(name="mismatch_counts")]
    merged_graph = helper.make_graph(nodes, "cases", inputs, outputs, initializers)
    opsets = onnx.load_from_string(create_op_model(NormConv, create_conv_node(LAYERS[0]))).opset_import
    return helper.make_model(merged_graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _generate_small_nodes(op):
    for seed in range(100):
        node = create_random_node(op, seed)
        if node["x"].size < _MAX_INPUT_SIZE and np.isfinite(evaluate_reference(op, node)[0]).all():
            yield node


def _generate_cases():
    """Yield (op, node) pairs. Every fourth node of an op that supports float16 has that dtype."""
    for layer in LAYERS:
        yield NormConv, create_conv_node(layer)
    for op in ALL_OPS:
        case_count = _CASES_PER_CONV_OP if issubclass(op, NormConv) else _CASES_PER_OP
        for index, node in enumerate(itertools.islice(_generate_small_nodes(op), case_count)):
            if FLOAT16_BINDING in op.TYPE_BINDINGS and index % 4 == 3:
                node |= {name: node[name].astype(np.float16) for name in op.LAYOUT_SENSITIVE_INPUTS if name in node}
            yield op, node
            if op in _SCALED_INT16_OPS:
                yield op, node | {"precision": "int16"}


def _create_negative_control():
    """Return a comparison graph that must count exactly two mismatches."""
    node = create_conv_node(LAYERS[0])
    [expected] = evaluate_reference(NormConv, node)
    expected.flat[[5, 50]] += 0.01
    return _create_comparison_graph(NormConv, node, expected)


def _create_int16_control():
    """Return a comparison graph that counts one mismatch only if it runs in int16, which rounds the 1 to 0."""
    weight = pack_weights(np.float32([[0], [1]]), WeightFormat.float32)
    node = {"x": np.float32([[1e6, 1]]), "weight": weight, "columns": 1, "precision": "int16"}
    return _create_comparison_graph(Linear, node, np.ones((1, 1)))


def _create_benchmark_graph():
    node = create_conv_node(Layer(512, (1,), (2000,)))
    return _create_comparison_graph(NormConv, node, evaluate_reference(NormConv, node)[0])


def _create_root_filesystem(directory):
    """Return a new subdirectory of `directory` with only the C example, its libraries, busybox and the init script."""
    root = directory / "root"
    root.mkdir()
    for mount_point in "proc", "sys":
        (root / mount_point).mkdir()
    executable = compile_c(ROOT / "examples" / "run_model.c", directory)
    for path in executable, directory / "libonnxruntime.so.1", ortnorm.get_library_path(), shutil.which("busybox"):
        shutil.copy(path, root)
    ldd_output = run_program("ldd", executable, ortnorm.get_library_path(), text=True)
    system_library_lines = re.sub(r".*onnxruntime.*", "", ldd_output)
    for library in re.findall(r"(/lib\S+) \(", system_library_lines):
        destination = root / Path(library).relative_to("/")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, destination)
    (root / "zero").write_bytes(bytes(4))
    (root / "init").write_text(_INIT_SCRIPT)
    (root / "init").chmod(0o755)
    return root


def test_every_op_and_algorithm_matches_the_reference(tmp_path):
    root = _create_root_filesystem(tmp_path)
    graphs = [_create_comparison_graph(op, node, evaluate_reference(op, node)[0]) for op, node in _generate_cases()]
    (root / "cases.onnx").write_bytes(_merge_graphs([*graphs, _create_negative_control(), _create_int16_control()]))
    (root / "benchmark.onnx").write_bytes(_merge_graphs([_create_benchmark_graph()]))
    stdout = run_program(ROOT / ".ci" / "bochs", root, text=True)
    results = {words[0]: words[1:] for words in map(str.split, stdout.splitlines()) if words}
    assert results.get("mismatch_counts") == ["0"] * len(graphs) + ["2", "1"], stdout
    # The emulator's clock counts instructions, so a shorter duration shows that the AVX-512 kernels ran.
    durations = {isa: float(results[isa][1]) - float(results[isa][0]) for isa in ("avx2", "avx512")}
    assert durations["avx512"] < 0.9 * durations["avx2"], stdout
