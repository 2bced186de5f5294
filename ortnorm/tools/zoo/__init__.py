"""The regression suite behind `ortnorm zoo`, for the built-in models or a directory of user models."""
