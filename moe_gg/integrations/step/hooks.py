"""Find the hooks that would notice a compiled step.

Dynamo runs only the hooks that it saw in the first layer it traced, and a batch without its padding has
another shape. So a module with a hook is left as stock, unless the hook is known not to depend on either.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from moe_gg.layers.modules import origin
from moe_gg.runtime.torch_private import HOOKS

_HARMLESS = (
    "moe_gg.",
    "transformers.utils.output_capturing",
    # These make the embeddings require a gradient.
    "transformers.modeling_utils",
    "peft.peft_model",
    "peft.utils.other",
    # These shard or move tensors.
    "torch.distributed.",
    "transformers.distributed.",
    "deepspeed.",
    "trl.models.activation_offloading",
)


def hook_origins(modules: Iterable[nn.Module]) -> Iterator[str]:
    """Name the Python module in which each of the modules' hooks was written."""
    return (origin(hook) for each in modules for name in HOOKS for hook in getattr(each, name).values())


def foreign_hook(modules: Iterable[nn.Module]) -> str | None:
    """Return the origin of a hook that may read or change the modules' tensors, if there is one."""
    return next((each for each in hook_origins(modules) if not each.startswith(_HARMLESS)), None)
