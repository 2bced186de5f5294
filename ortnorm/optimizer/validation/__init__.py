"""Numerical checks of a rewrite against the original graph."""
