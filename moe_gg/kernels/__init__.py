"""The steps of a pass: each a Triton kernel, its launcher and a torch twin. Private."""
