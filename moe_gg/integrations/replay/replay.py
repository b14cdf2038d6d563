"""Send each token to recorded experts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.blocks import find_blocks
from moe_gg.integrations.replay.position import Pass, decoders, following_passes
from moe_gg.integrations.replay.steering import steered
from moe_gg.layers.checks import kind_of
from moe_gg.runtime.torch_private import in_backward, saves_through_hooks


def _checked(expert_ids: Tensor, layers: int) -> Tensor:
    """As int64, in a copy."""
    ids = expert_ids
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"expert_ids must be a tensor of integers, got {kind_of(ids)}")
    if ids.dim() != 4 or ids.shape[2] != layers or not ids.numel():
        raise ValueError(
            f"expert_ids must be [batch, length, MoE layers, K], where this model has {layers} MoE layers "
            f"and dense ones do not count; got {list(ids.shape)}"
        )
    ids = ids.to(torch.int64, copy=True)
    if (least := int(ids.min())) < -1:
        raise ValueError(f"expert_ids holds {least}; the only negative id is -1, which routes freely")
    if ((ids < 0).any(-1) != (ids < 0).all(-1)).any():
        raise ValueError("expert_ids has -1 in some of a token's K slots; it must be in all of them or none")
    return ids


class _Replay:
    def __init__(self, layers: list[str], ids: Tensor, current: Pass) -> None:
        self.layers, self.ids, self.current = layers, ids, current
        self.largest = ids.amax((0, 1, 3)).tolist()
        self.used = self.closed = self.may_recompute = False

    def steer(self, index: int, tokens: tuple[int, int], own_TK: Tensor, num_experts: int) -> Tensor:
        name, ids = self.layers[index], self.ids[:, :, index]
        (batch, length, k), start = ids.shape, self.current.start or 0
        if self.largest[index] >= num_experts:
            raise ValueError(
                f"expert_ids holds {self.largest[index]} for {name}, which has {num_experts} experts"
            )
        if k != own_TK.shape[1]:
            raise ValueError(f"expert_ids has {k} experts a token, but {name} chooses {own_TK.shape[1]}")
        if self.current.cached and tokens[0] == batch and start + tokens[1] <= length:
            ids = ids[:, start : start + tokens[1]]
        elif start or tokens not in ((batch, length), (1, batch * length)):
            raise ValueError(
                f"expert_ids is for {batch} sequences of {length} tokens, but {name} got {tokens[0]} of "
                f"{start + tokens[1]}. Give -1 for tokens without a record, such as generate()'s last"
            )
        self.used = True
        self.may_recompute |= not in_backward() and (saves_through_hooks() or not torch.is_grad_enabled())
        ids_TK = ids.flatten(0, 1).to(own_TK.device)
        return ids_TK.where(ids_TK >= 0, own_TK)

    def guard(self, module: nn.Module, args: Any, output: Any) -> None:
        """Checkpointing routes again in backward, which must not come after the replay has ended."""
        parts = output.values() if isinstance(output, Mapping) else output
        for part in parts if isinstance(output, Mapping | tuple | list) else [output]:
            if self.may_recompute and isinstance(part, Tensor) and part.grad_fn is not None:
                part.register_hook(self.refuse_late_backward)

    def refuse_late_backward(self, _: Tensor) -> None:
        if self.closed:
            raise RuntimeError(
                "backward came after replay_routing had ended, so checkpointed layers would route afresh. "
                "Put the forward and the backward pass inside it"
            )


@contextlib.contextmanager
def replay_routing(model: nn.Module, expert_ids: Tensor) -> Iterator[None]:
    """Route by `expert_ids` [batch, length, MoE layers, K], in forward and backward; -1 routes freely.

    The weights come from the current scores, so routers still learn.
    """
    blocks = find_blocks(model)
    ids = _checked(expert_ids, len(blocks))
    with following_passes(model, blocks) as current, contextlib.ExitStack() as undo:
        replay = _Replay([block.name for block in blocks], ids, current)
        undo.callback(setattr, replay, "closed", True)
        undo.enter_context(steered(blocks, replay.steer))
        for module in {model, *decoders(model, blocks)}:
            undo.enter_context(module.register_forward_hook(replay.guard))
        yield
    if not replay.used:
        raise RuntimeError(
            f"nothing was replayed: no router of {type(model).__name__} ran inside replay_routing"
        )
