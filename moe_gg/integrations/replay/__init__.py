"""Record the experts that a model's routers choose, and make them choose those again."""
