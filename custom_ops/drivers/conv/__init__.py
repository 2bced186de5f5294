"""The convolution drivers. `convolution.py` is the entry point."""
