"""Grouped GEMMs. `grouped.py` has the entry points, `gemm` and `wgrad`, and `select.py` picks the kernel."""
