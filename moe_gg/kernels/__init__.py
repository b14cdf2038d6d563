"""Kernels, their launchers, and their fallbacks in plain torch."""
