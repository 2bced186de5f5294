"""Parallel drivers. Each partitions an op into tasks, which call the tile functions of `primitives`."""
