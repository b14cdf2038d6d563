"""What follows a GEMM: the bias, the activation and its derivative, and casts of those."""
