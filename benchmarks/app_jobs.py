"""Command lines for applications, as their users would run them. They need the extra `apps`, and two need Node.js."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import wave
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ortnorm.tools.zoo.builders.published import (
    KOKORO,
    MINILM,
    PIPER,
    PIPER_VOICE,
    HubRepository,
    download_file,
    generate_kokoro_voice,
)

_SENTENCES = (
    "The ferry leaves at seven, so we should be at the harbour by half past six.",
    "Nobody had told the baker that the road would be closed for the whole week.",
    "A small lamp stood on the desk, and under it lay a map of the northern coast.",
    "When the rain finally stopped, the children ran out to look for snails.",
)
_PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
_NODE_DIRECTORY = Path(__file__).parents[1] / "build" / "node"
_SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))


class Job(NamedTuple):
    command: list[str | Path]
    """A Python script or an executable, followed by its arguments."""
    output_path: Path

    def run_plain(self) -> str:
        """Run the command without ortnorm, and return its stderr."""
        is_python_script = str(self.command[0]).endswith(".py")
        return self._run_with_prefix([sys.executable] if is_python_script else [])

    def run_with_ortnorm(self, *options: str | Path) -> str:
        """Run the command under `ortnorm run` with `options`, and return its stderr."""
        return self._run_with_prefix([_SCRIPTS_DIRECTORY / "ortnorm", "run", *options])

    def read_output(self) -> np.ndarray:
        if self.output_path.suffix == ".npy":
            return np.load(self.output_path)
        if self.output_path.suffix == ".float32":
            return np.fromfile(self.output_path, np.float32)
        with wave.open(str(self.output_path)) as audio:
            return np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / 2**15

    def _run_with_prefix(self, prefix: Sequence[str | Path]) -> str:
        self.output_path.unlink(missing_ok=True)
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        process = subprocess.run([*prefix, *self.command], env=environment, capture_output=True, text=True, check=False)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return process.stderr


def _create_text(sentence_count: int) -> str:
    return " ".join(np.resize(_SENTENCES, sentence_count))


def _install_node_program(script_name: str) -> Path:
    """Return the script's copy beside its packages. Their install scripts would only download GPU libraries."""
    _NODE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in "package.json", script_name:
        shutil.copy(_PROGRAMS_DIRECTORY / name, _NODE_DIRECTORY)
    command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
    subprocess.run(command, cwd=_NODE_DIRECTORY, check=True)
    return _NODE_DIRECTORY / script_name


def _download_directory(repository: HubRepository) -> Path:
    for filename in "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx":
        download_file(repository, filename)
    return download_file(repository, "config.json").parent


def _create_kokoro_js_job(directory: Path, is_long: bool) -> Job:
    text = _create_text(6 if is_long else 1)  # kokoro-js cuts a longer text.
    output_path = directory / "speech.float32"
    return Job(
        ["node", _install_node_program("speak.mjs"), _download_directory(KOKORO), text, output_path], output_path
    )


def _create_sherpa_job(directory: Path, is_long: bool) -> Job:
    """sherpa-onnx needs a voice's settings in the model's metadata, and its phonemes in a file."""
    from piper.phonemize_espeak import EspeakPhonemizer

    config = json.loads(download_file(PIPER, f"{PIPER_VOICE}.json").read_bytes())
    model = onnx.load(download_file(PIPER, PIPER_VOICE))
    metadata = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us", "has_espeak": "1"}
    onnx.helper.set_model_props(
        model, metadata | {"n_speakers": "1", "sample_rate": str(config["audio"]["sample_rate"])}
    )
    onnx.save(model, model_path := directory / "voice.onnx")
    tokens_path = directory / "tokens.txt"
    tokens_path.write_text("".join(f"{symbol} {ids[0]}\n" for symbol, ids in config["phoneme_id_map"].items()), "utf-8")
    sentences = EspeakPhonemizer().phonemize("en-us", _create_text(40 if is_long else 1))
    phonemes_path = directory / "phonemes.txt"
    phonemes_path.write_text("\n".join(map("".join, sentences)), "utf-8")
    output_path = directory / "speech.npy"
    return Job(
        [_PROGRAMS_DIRECTORY / "speak_sherpa.py", model_path, tokens_path, phonemes_path, output_path], output_path
    )


def _create_kokoro_job(directory: Path, is_long: bool) -> Job:
    voices_path = directory / "voices.npz"
    np.savez(voices_path, seeded=np.tile(generate_kokoro_voice(), (510, 1, 1)))
    model_path = download_file(KOKORO, "onnx/model.onnx")
    text = _create_text(8 if is_long else 1)
    output_path = directory / "speech.npy"
    return Job([_PROGRAMS_DIRECTORY / "speak.py", model_path, voices_path, text, output_path], output_path)


def _create_piper_job(directory: Path, is_long: bool) -> Job:
    download_file(PIPER, f"{PIPER_VOICE}.json")
    model_path = download_file(PIPER, PIPER_VOICE)
    text_path = directory / "text.txt"
    text_path.write_text(_create_text(40 if is_long else 1))
    output_path = directory / "speech.wav"
    command: list[str | Path] = [_SCRIPTS_DIRECTORY / "piper", "-m", model_path, "-i", text_path, "-f", output_path]
    command += ["--noise-scale", "0", "--noise-w-scale", "0"]  # These options make the output deterministic.
    return Job(command, output_path)


def _create_rapidocr_job(directory: Path, is_long: bool) -> Job:
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (1100, 760), "white")
    ImageDraw.Draw(page).text((40, 40), "\n".join(_SENTENCES * 2), "black", font_size=26, spacing=50)
    image_path = directory / "page.png"
    page.save(image_path)
    image_paths = [image_path] * (12 if is_long else 1)
    output_path = directory / "lines.npy"
    return Job([_PROGRAMS_DIRECTORY / "read.py", output_path, *image_paths], output_path)


def _create_embedding_job(script_name: str, directory: Path, is_long: bool) -> Job:
    model_directory = _download_directory(MINILM)
    download_file(MINILM, "special_tokens_map.json")
    sentence_counts = np.random.default_rng(0).integers(1, 8, 500 if is_long else 4)
    text_path = directory / "texts.txt"
    text_path.write_text("\n".join(f"{index}. {_create_text(count)}" for index, count in enumerate(sentence_counts)))
    if script_name.endswith(".mjs"):
        output_path = directory / "vectors.float32"
        return Job(["node", _install_node_program(script_name), model_directory, text_path, output_path], output_path)
    output_path = directory / "vectors.npy"
    return Job([_PROGRAMS_DIRECTORY / script_name, model_directory, text_path, output_path], output_path)


JOB_FACTORIES: dict[str, Callable[[Path, bool], Job]] = {
    "kokoro-onnx": _create_kokoro_job,
    "piper-tts": _create_piper_job,
    "rapidocr": _create_rapidocr_job,
    "sentence-transformers": partial(_create_embedding_job, "embed.py"),
    "fastembed": partial(_create_embedding_job, "embed_fast.py"),
    "kokoro-js": _create_kokoro_js_job,
    "transformers.js": partial(_create_embedding_job, "embed.mjs"),
    "sherpa-onnx": _create_sherpa_job,
}
"""For each application, a function that takes a working directory and `is_long`, and returns the job."""
EMBEDDING_APPS = ("sentence-transformers", "fastembed", "transformers.js")
"""They ignore the outputs at padded positions, so they may run with `--masked-outputs zero`."""
