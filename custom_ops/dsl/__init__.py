"""The embedded language of the kernels: vectors, views, structs, scratchpads, parallel loops and calls to C."""

from custom_ops.dsl import named_tuples  # noqa: F401  # The import registers `_replace` with Numba.
