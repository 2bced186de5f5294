"""Optimizes a model while its session is created, for `InferenceSession`, `patch` and `ortnorm run`.

A cache hit must be fast. So only `preparing` and `recording` import onnx, and they are imported lazily.
"""
