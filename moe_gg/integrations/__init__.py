"""Other people's models. Importing `transformers`, `torchao` or `torchtitan` from here registers with it."""

from moe_gg.integrations.packed.loading import from_pretrained
from moe_gg.integrations.swapping.swap import swap, unswap

__all__ = ["from_pretrained", "swap", "unswap"]
