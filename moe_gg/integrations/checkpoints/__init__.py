"""Read and write checkpoints whose experts are quantised, and pack experts while they load."""
