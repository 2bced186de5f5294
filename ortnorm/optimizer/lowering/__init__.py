"""Lowers fused nodes to ONNX nodes, and protects the result from ONNX Runtime's own graph optimizer."""
