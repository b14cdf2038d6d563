"""Experts whose weights stay in four or eight bits: how they are held, read from checkpoints and made."""
