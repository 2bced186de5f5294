"""Convolution geometry, algorithm selection, work partitioning and the cost model.

The optimizer calls these functions, and Numba compiles the same ones into the kernels. They therefore use only
integers, floats and named tuples. Only `cost` is never compiled.
"""
