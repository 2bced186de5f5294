"""Synthesize speech with a Piper voice in sherpa-onnx, without importing ortnorm.

Usage: speak_sherpa.py MODEL_PATH TOKENS_PATH PHONEMES_PATH OUTPUT_PATH
"""

import sys
from pathlib import Path

import numpy as np
import sherpa_onnx

model_path, tokens_path, phonemes_path, output_path = sys.argv[1:]
voice = sherpa_onnx.OfflineTtsVitsModelConfig(model=model_path, tokens=tokens_path, noise_scale=0, noise_scale_w=0)
synthesizer = sherpa_onnx.OfflineTts(sherpa_onnx.OfflineTtsConfig(sherpa_onnx.OfflineTtsModelConfig(vits=voice)))
config = sherpa_onnx.GenerationConfig()
config.silence_scale = 1  # Otherwise a threshold on the samples decides the length.
sentences = Path(phonemes_path).read_text(encoding="utf-8").splitlines()
config.phoneme_codepoints = [list(map(ord, sentence)) for sentence in sentences]
np.save(output_path, np.array(synthesizer.generate("", config).samples, np.float32))
