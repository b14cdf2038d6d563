"""Autograd Functions and modules. The public names are those that `moe_gg` exports."""
