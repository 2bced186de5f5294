"""The interface to ONNX Runtime's C API: registration, the kernel context, and memory management."""
