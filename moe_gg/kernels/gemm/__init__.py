"""Grouped products. `products.py` has the two ways in, and `select.py` says who computes them."""
