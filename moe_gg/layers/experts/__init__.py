"""The routed experts: their functions, autograd, and two passes."""
