import os

# Idle OpenBLAS threads spin, and would take the cores of the other test processes. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
