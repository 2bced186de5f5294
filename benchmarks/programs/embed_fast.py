"""Embed each line of a file with fastembed, without importing ortnorm.

Usage: embed_fast.py MODEL_DIRECTORY TEXT_PATH OUTPUT_PATH
"""

import sys
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"

model_directory, text_path, output_path = sys.argv[1:]
texts = Path(text_path).read_text().splitlines()
TextEmbedding.add_custom_model(MODEL_NAME, PoolingType.MEAN, True, ModelSource(hf=MODEL_NAME), dim=384)
np.save(output_path, list(TextEmbedding(MODEL_NAME, specific_model_path=model_directory).embed(texts)))
