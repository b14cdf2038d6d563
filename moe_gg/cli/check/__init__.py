"""`moe-gg check`: a self-test of this machine's kernels against the reference."""
