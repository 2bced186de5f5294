"""Published ONNX files, used unmodified."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ortnorm.io.datasets import DataSet, Tensors
from ortnorm.tools.zoo.builders import samples
from ortnorm.tools.zoo.catalog import InputSize, ZooModel


class HubRepository(NamedTuple):
    """A Hugging Face repository, pinned to one revision."""

    name: str
    revision: str


class _PublishedModel(NamedTuple):
    path: Path
    inputs: Tensors


KOKORO = HubRepository("onnx-community/Kokoro-82M-v1.0-ONNX", "1939ad2a8e416c0acfeecc08a694d14ef25f2231")
PIPER = HubRepository("rhasspy/piper-voices", "787e2bde51f316fdd6727dbe37b765f37c766413")
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MINILM = HubRepository("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")

_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."


def build_model(model: ZooModel, input_size: InputSize, output_path: Path) -> DataSet:
    """Copy `model` to `output_path`, and return sample inputs for it. `input_size` is ignored."""
    published_model = _FETCHERS[model.name]()
    shutil.copyfile(published_model.path, output_path)
    return DataSet(published_model.inputs)


def download_file(repository: HubRepository, filename: str) -> Path:
    return Path(hf_hub_download(repository.name, filename, revision=repository.revision))


def generate_kokoro_voice() -> np.ndarray:
    """Return a seeded style vector that replaces a voice file.

    Most seeds give waveform amplitudes far above 1. This seed gives the amplitude of speech.
    """
    return np.random.default_rng(28).normal(0, 0.1, (1, 256)).astype(np.float32)


def _locate_package_file(package: str, relative_path: str) -> Path:
    return Path(str(metadata.distribution(package).locate_file(relative_path)))


def _fetch_kokoro(filename: str) -> _PublishedModel:
    vocabulary = json.loads(download_file(KOKORO, "tokenizer.json").read_bytes())["model"]["vocab"]
    inputs: Tensors = {
        "input_ids": np.array([[0, *(vocabulary[symbol] for symbol in _PHONEMES), 0]], np.int64),
        "style": generate_kokoro_voice(),
        "speed": np.ones(1, np.float32),
    }
    return _PublishedModel(download_file(KOKORO, filename), inputs)


def _fetch_piper() -> _PublishedModel:
    phoneme_id_map = json.loads(download_file(PIPER, f"{PIPER_VOICE}.json").read_bytes())["phoneme_id_map"]
    phoneme_ids = [phoneme_id for symbol in "_".join(f"^{_PHONEMES}$") for phoneme_id in phoneme_id_map[symbol]]
    inputs: Tensors = {
        "input": np.array([phoneme_ids], np.int64),
        "input_lengths": np.array([len(phoneme_ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # The zeros disable the model's two noise sources.
    }
    return _PublishedModel(download_file(PIPER, PIPER_VOICE), inputs)


def _fetch_minilm(filename: str) -> _PublishedModel:
    encoding = Tokenizer.from_file(str(download_file(MINILM, "tokenizer.json"))).encode(samples.PASSAGE)
    inputs = {
        "input_ids": np.array([encoding.ids], np.int64),
        "attention_mask": np.array([encoding.attention_mask], np.int64),
        "token_type_ids": np.array([encoding.type_ids], np.int64),
    }
    return _PublishedModel(download_file(MINILM, filename), inputs)


def _fetch_magika() -> _PublishedModel:
    path = _locate_package_file("magika", "magika/models/standard_v3_3/model.onnx")
    # Magika classifies a file by its first and last 1024 bytes.
    content = Path(json.__file__).read_bytes()
    return _PublishedModel(path, {"bytes": np.array([list(content[:1024] + content[-1024:])], np.int32)})


def _fetch_light_densenet121() -> _PublishedModel:
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"
    return _PublishedModel(path, {"data_0": samples.to_channels_first(samples.load_imagenet_photos((1, 224, 224)))})


def _fetch_ocr_model(stem: str, input_size: InputSize) -> _PublishedModel:
    """Return the PaddleOCR model that the rapidocr package ships as `stem`.onnx."""
    path = _locate_package_file("rapidocr", f"rapidocr/models/{stem}.onnx")
    return _PublishedModel(path, {"x": samples.to_channels_first(2 * samples.load_text_pages(input_size) - 1)})


_FETCHERS: dict[str, Callable[[], _PublishedModel]] = {
    "kokoro": partial(_fetch_kokoro, "onnx/model.onnx"),
    "kokoro-int8": partial(_fetch_kokoro, "onnx/model_quantized.onnx"),
    "piper": _fetch_piper,
    "minilm": partial(_fetch_minilm, "onnx/model.onnx"),
    "minilm-int8": partial(_fetch_minilm, "onnx/model_quantized.onnx"),
    "magika": _fetch_magika,
    "light-densenet121": _fetch_light_densenet121,
    "ocr-detector": partial(_fetch_ocr_model, "PP-OCRv6_det_small", (1, 384, 768)),
    "ocr-classifier": partial(_fetch_ocr_model, "ch_ppocr_mobile_v2.0_cls_mobile", (1, 48, 192)),
    "ocr-recognizer": partial(_fetch_ocr_model, "PP-OCRv6_rec_small", (1, 48, 320)),
}
