"""The preload library for Linux, which interposes on the sessions of any program that links a shared ONNX Runtime."""
