"""The router: its module, its two passes, its statistics and load balancing."""
