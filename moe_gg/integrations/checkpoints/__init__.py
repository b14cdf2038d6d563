"""Checkpoints whose experts are packed, or are to be: their layouts, reading and writing."""
