"""Draw the README's chart from the JSON that `benchmarks.models` writes."""

import json
from pathlib import Path

import matplotlib
import typer
from matplotlib.figure import Figure

from benchmarks.common import NCNN, OPENVINO, ORTNORM
from benchmarks.models import MODEL_FAMILIES

_BAR_STYLES = {ORTNORM: ("ortnorm", "#1f6fc4"), OPENVINO: ("OpenVINO", "#8c959f"), NCNN: ("ncnn", "#d0b98a")}
"""The legend label and the colour of each runtime."""
_BAR_HEIGHT = 0.3


def main(results: Path, output: Path) -> None:
    document = json.loads(results.read_text())
    speedups_by_model = {
        row["model"]: row["speedup"]
        for row in document["rows"]
        if row["size"] == "default" and ORTNORM in row["speedup"]
    }
    if missing_names := [name for names in MODEL_FAMILIES.values() for name in names if name not in speedups_by_model]:
        raise typer.BadParameter(f"{results} has no ortnorm timing for the model {missing_names[0]}")
    figure = Figure(figsize=(8, 11.5), layout="constrained")
    family_sizes = [len(model_names) for model_names in MODEL_FAMILIES.values()]
    subplots = figure.subplots(len(MODEL_FAMILIES), sharex=True, height_ratios=family_sizes)
    for axes, (family, model_names) in zip(subplots, MODEL_FAMILIES.items(), strict=True):
        for bar_index, (runtime, (label, colour)) in enumerate(_BAR_STYLES.items()):
            speedups = [speedups_by_model[name].get(runtime, {}).get("median", 0) for name in model_names]
            y_positions = [index + (bar_index - 1) * _BAR_HEIGHT for index in range(len(model_names))]
            bars = axes.barh(y_positions, speedups, _BAR_HEIGHT, color=colour, label=label)
            bar_labels = [f"{speedup:.2f}x" if speedup else "" for speedup in speedups]
            axes.bar_label(bars, bar_labels, fontsize=6.5, padding=2)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--", label="ONNX Runtime", zorder=0)
        axes.set_yticks(range(len(model_names)), model_names, fontsize=9)
        axes.set_ylim(len(model_names) - 0.5, -0.5)
        axes.set_title(family, loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.spines[["top", "right"]].set_visible(False)
    subplots[-1].set_xlabel("speed over ONNX Runtime")
    subplots[-3].legend(frameon=False, loc="center right", fontsize=9)
    thread_count = document["rows"][0]["threads"]
    figure.suptitle(f"Whole models, float32, {thread_count} threads. {document['machine']}", fontsize=10)
    # A fixed hash salt and no date make the SVG file reproducible.
    with matplotlib.rc_context({"svg.hashsalt": "ortnorm", "svg.fonttype": "none"}):
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
