"""Kernels, their launchers, and their twins in plain torch."""
