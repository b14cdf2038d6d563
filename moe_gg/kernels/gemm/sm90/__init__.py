"""Warp-specialised GEMMs for Hopper, in Gluon. Only `select` imports them, and only where they can run."""
