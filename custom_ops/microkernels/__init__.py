"""Loops whose operands stay in registers. They know nothing of caches or threads."""
