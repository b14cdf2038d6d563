"""`compile`: the whole training step of a swapped transformers model, made fast part by part."""
