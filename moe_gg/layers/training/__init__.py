"""What a training loop calls, and what checks that it does."""
