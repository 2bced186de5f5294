"""Recognize the text in images with rapidocr, without importing ortnorm.

Usage: read.py OUTPUT_PATH IMAGE_PATH...
"""

import sys

import numpy as np
from rapidocr import RapidOCR

output_path, *image_paths = sys.argv[1:]
engine = RapidOCR()
lines: list[str] = []
for image_path in image_paths:
    lines += getattr(engine(image_path), "txts", None) or ()
np.save(output_path, lines)
