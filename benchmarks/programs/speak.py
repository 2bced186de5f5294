"""Synthesize speech with kokoro-onnx, without importing ortnorm.

Usage: speak.py MODEL_PATH VOICES_PATH TEXT OUTPUT_PATH
"""

import sys

import numpy as np
from kokoro_onnx import Kokoro

model_path, voices_path, text, output_path = sys.argv[1:]
waveform = Kokoro(model_path, voices_path).create(text, "seeded")[0]
np.save(output_path, waveform)
