"""Graph transformations that the passes are built from."""
