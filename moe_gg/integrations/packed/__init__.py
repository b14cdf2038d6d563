"""Experts whose weights stay in four or eight bits: how they are held and made."""
