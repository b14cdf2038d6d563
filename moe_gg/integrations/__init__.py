"""Other libraries. Importing `transformers`, `torchao` or `torchtitan` from here registers with it."""
