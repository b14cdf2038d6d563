"""What follows a product: the bias, the activation and its derivative, and casts of those."""
