"""The command line, and the measurements and the regression suite behind it."""
