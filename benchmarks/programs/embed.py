"""Embed each line of a file with sentence-transformers, without importing ortnorm.

Usage: embed.py MODEL_DIRECTORY TEXT_PATH OUTPUT_PATH
"""

import sys
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

model_directory, text_path, output_path = sys.argv[1:]
texts = Path(text_path).read_text().splitlines()
np.save(output_path, SentenceTransformer(model_directory, backend="onnx").encode(texts))
