"""Casts to the formats of `formats.py`."""
