"""Breaks down a model's run time by op type and category, using ONNX Runtime's profiler."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortnorm.directories import create_temporary_directory
from ortnorm.tools.measurement.sessions import Runner, create_session_options

CATEGORIES = ("Conv", "MatMul", "norm", "elementwise", "layout", "other")

# The first match wins, so that NormConv counts as Conv.
_CATEGORY_BY_SUBSTRING = {"Conv": "Conv", "MatMul": "MatMul", "Gemm": "MatMul", "Norm": "norm", "Gelu": "elementwise"}
_OP_TYPES_BY_CATEGORY = {
    "Conv": "InvertedResidual",
    "MatMul": "Linear FusedAttention Attention MultiHeadAttention",
    "norm": "Moments ReduceMean ReduceSum ReduceSumSquare ReduceL2",
    "elementwise": "Abs Add Cast Clip Cos Div Elu Erf Exp HardSigmoid HardSwish LeakyRelu Log Max Min Mish Mul Neg "
    "Pow PRelu Reciprocal Relu Rotary Selu Sigmoid Sin Softplus Sqrt Sub Sum Swish Tanh Where",
    "layout": "Concat DepthToSpace Expand Flatten Pad Reformat ReorderInput ReorderOutput Reshape Slice "
    "Shuffle SpaceToDepth Split Squeeze Tile Transpose Unsqueeze",
}
# The time of a control-flow node is that of its subgraphs' nodes, which the trace also lists.
_CONTROL_FLOW_OPS = {"If", "Loop", "Scan"}
_PROFILED_RUN_COUNT = 3


def categorize_op(op_type: str) -> str:
    for category, op_types in _OP_TYPES_BY_CATEGORY.items():
        if op_type in op_types.split():
            return category
    for substring, category in _CATEGORY_BY_SUBSTRING.items():
        if substring in op_type.removeprefix("RandomNormal"):  # RandomNormal contains "Norm", but is not a norm.
            return category
    return "other"


def profile_op_types(path: Path, inputs: Mapping[str, Any], thread_count: int) -> Counter[str]:
    """Return the seconds that each op type takes in a warm run."""
    with create_temporary_directory() as directory:
        options = create_session_options(thread_count)
        options.enable_profiling = True
        options.profile_file_prefix = str(directory / "profile")
        runner = Runner(path, options)
        try:
            for _ in range(_PROFILED_RUN_COUNT):
                runner(inputs)
        finally:
            trace = Path(runner.session.end_profiling()).read_text("utf-8", errors="replace")
    events = _parse_events(trace)
    last_run_start = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    seconds_by_op_type = Counter[str]()
    for event in events:
        op_type = event.get("args", {}).get("op_name")
        if op_type and op_type not in _CONTROL_FLOW_OPS and event["ts"] >= last_run_start:
            seconds_by_op_type[op_type] += event["dur"] / 1e6
    return seconds_by_op_type


def profile_categories(path: Path, inputs: Mapping[str, Any], thread_count: int) -> dict[str, float]:
    """Return the fraction of a warm run that each of `CATEGORIES` takes."""
    seconds_by_category = dict.fromkeys(CATEGORIES, 0.0)
    for op_type, seconds in profile_op_types(path, inputs, thread_count).items():
        seconds_by_category[categorize_op(op_type)] += seconds
    total_seconds = sum(seconds_by_category.values()) or 1.0
    return {category: seconds / total_seconds for category, seconds in seconds_by_category.items()}


def _parse_events(trace: str) -> list[dict[str, Any]]:
    """Parse `trace`, which has one JSON event per line.

    ONNX Runtime may write a node name unescaped, so a malformed line is skipped without losing the other events.
    """
    events = []
    for line in trace.splitlines():
        try:
            event = json.loads(line.rstrip(","), strict=False)
        except ValueError:
            continue
        if isinstance(event, dict) and {"name", "ts", "dur"} <= event.keys():
            events.append(event)
    return events
