"""Pretrained transformers, exported from PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import nn

from ortnorm.io.datasets import DataSet, Tensors
from ortnorm.tools.zoo.builders import samples
from ortnorm.tools.zoo.catalog import InputSize, ZooModel

_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"
_DINOV2 = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_WHISPER_TINY = "openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
_WHISPER_BASE = "openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb"
_CACHED_TOKEN_COUNT = 30


class _Export(NamedTuple):
    network: nn.Module
    inputs: Tensors
    output_names: list[str]
    dynamic_axes: dict[str, dict[int, str]]
    """If there are any, the TorchScript exporter is used, as optimum does. Otherwise it is dynamo."""


def build_model(model: ZooModel, input_size: InputSize, output_path: Path) -> DataSet:
    """Export `model` to `output_path`, and return sample inputs with PyTorch's outputs for them."""
    with torch.no_grad():
        export = _BUILDERS[model.name](input_size)
        arguments = tuple(map(torch.from_numpy, export.inputs.values()))
        options: dict[str, Any] = {"dynamo": True, "external_data": False, "verbose": False}
        if export.dynamic_axes:
            options = {"dynamo": False, "dynamic_axes": export.dynamic_axes, "opset_version": 17}
        torch.onnx.export(
            export.network.eval(),
            arguments,
            str(output_path),
            input_names=list(export.inputs),
            output_names=export.output_names,
            **options,
        )
        outputs = (output.numpy() for output in export.network(*arguments))
        return DataSet(export.inputs, dict(zip(export.output_names, outputs, strict=True)))


class _FirstOutput(nn.Module):
    """Passes positional inputs to `network` by name, and returns only its first output."""

    def __init__(self, network: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.network = network
        self.input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.network(**dict(zip(self.input_names, inputs, strict=True)))[0],)


class _DecoderStep(nn.Module):
    """The caches are each layer's self-attention keys and values, followed by those of its cross-attention."""

    def __init__(self, whisper: transformers.WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.whisper = whisper

    def forward(self, input_ids: torch.Tensor, *caches: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.EncoderDecoderCache([caches[start : start + 4] for start in range(0, len(caches), 4)])
        unused_encoder_output = torch.zeros(1, 1, self.whisper.config.d_model)
        logits = self.whisper(
            decoder_input_ids=input_ids, encoder_outputs=(unused_encoder_output,), past_key_values=cache
        )[0]
        layers = cache.self_attention_cache.layers
        return logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


def _load_pretrained[T: transformers.PreTrainedModel](model_class: type[T], repository: tuple[str, str]) -> T:
    name, revision = repository
    return model_class.from_pretrained(name, revision=revision, dtype=torch.float32)


def _build_reranker(input_size: InputSize) -> _Export:
    name, revision = _RERANKER
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    inputs = samples.create_padded_batch(tokenizer(samples.PASSAGE)["input_ids"])
    network = _load_pretrained(transformers.BertForSequenceClassification, _RERANKER)
    dynamic_axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    return _Export(_FirstOutput(network, list(inputs)), inputs, ["logits"], dynamic_axes)


def _build_dinov2(input_size: InputSize) -> _Export:
    inputs = {"pixel_values": samples.to_channels_first(samples.load_imagenet_photos(input_size))}
    network = _FirstOutput(_load_pretrained(transformers.Dinov2Model, _DINOV2), list(inputs))
    return _Export(network, inputs, ["last_hidden_state"], {})


def _generate_audio_features(config: transformers.WhisperConfig) -> np.ndarray:
    """Return 30 seconds of log-mel frames, scaled as Whisper's feature extractor scales them."""
    frames = samples.generate_spectrograms((1, 2 * config.max_source_positions), config.num_mel_bins)
    return samples.to_channels_first((np.maximum(frames, frames.max() - 8) + 4) / 4)


def _build_whisper_encoder(input_size: InputSize) -> _Export:
    whisper = _load_pretrained(transformers.WhisperModel, _WHISPER_TINY)
    inputs = {"input_features": _generate_audio_features(whisper.config)}
    network = _FirstOutput(whisper.encoder, list(inputs))
    return _Export(network, inputs, ["last_hidden_state"], {"input_features": {0: "batch"}})


def _build_whisper_decoder(input_size: InputSize) -> _Export:
    whisper = _load_pretrained(transformers.WhisperForConditionalGeneration, _WHISPER_BASE)
    name, revision = _WHISPER_BASE
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    token_ids = torch.tensor([tokenizer(samples.PASSAGE)["input_ids"][: _CACHED_TOKEN_COUNT + 1]])
    features = torch.from_numpy(_generate_audio_features(whisper.config))
    cache = whisper(features, decoder_input_ids=token_ids[:, :-1], use_cache=True).past_key_values

    inputs = {"input_ids": token_ids[:, -1:].numpy()}
    dynamic_axes = {"input_ids": {0: "batch"}}
    output_names = ["logits"]
    for index in range(whisper.config.decoder_layers):
        for side, layers in ("decoder", cache.self_attention_cache), ("encoder", cache.cross_attention_cache):
            for kind, tensor in ("key", layers.layers[index].keys), ("value", layers.layers[index].values):
                inputs[f"past_key_values.{index}.{side}.{kind}"] = tensor.contiguous().numpy()
                dynamic_axes[f"past_key_values.{index}.{side}.{kind}"] = {0: "batch", 2: f"{side}_length"}
        output_names += [f"present.{index}.decoder.key", f"present.{index}.decoder.value"]
    return _Export(_DecoderStep(whisper), inputs, output_names, dynamic_axes)


_BUILDERS: dict[str, Callable[[InputSize], _Export]] = {
    "reranker": _build_reranker,
    "dinov2-small": _build_dinov2,
    "whisper-encoder": _build_whisper_encoder,
    "whisper-decoder": _build_whisper_decoder,
}
