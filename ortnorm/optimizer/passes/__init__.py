"""The graph passes, in the order that `pipeline.PASSES` gives."""
