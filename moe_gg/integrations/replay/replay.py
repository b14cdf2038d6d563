"""Send each token to recorded experts."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.blocks import Pass, decoders, find_blocks, following_passes
from moe_gg.integrations.replay.recomputation import SteeredPasses
from moe_gg.layers.checks import kind_of


def _checked(expert_ids: Tensor, layers: int) -> Tensor:
    """Return an int64 copy of the ids, in which every token without a record has -1."""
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
    repeats = (ids.sort().values.diff() == 0).any(-1, keepdim=True)  # filler, as verl and vLLM write it
    return ids.masked_fill_(repeats, -1)


class _Replay:
    def __init__(self, layers: list[str], ids: Tensor, current: Pass) -> None:
        self.layers, self.ids, self.current = layers, ids, current
        self.largest = ids.amax((0, 1, 3)).tolist()
        self.used = False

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
        ids_TK = ids.flatten(0, 1).to(own_TK.device)
        return ids_TK.where(ids_TK >= 0, own_TK)


@contextlib.contextmanager
def replay_routing(model: nn.Module, expert_ids: Tensor) -> Iterator[None]:
    """Route by `expert_ids` [batch, length, MoE layers, K] in the forward passes inside the `with`.

    A token with -1, or with a repeated id, routes freely. The weights come from the current scores, so
    routers still learn. Activation checkpointing recomputes each pass with the routing that the pass had.
    """
    blocks = find_blocks(model)
    ids = _checked(expert_ids, len(blocks))
    with following_passes(model, blocks) as current:
        replay = _Replay([block.name for block in blocks], ids, current)
        with SteeredPasses([model, *decoders(model, blocks)], blocks, replay.steer).opened():
            yield
    if not replay.used:
        raise RuntimeError(
            f"nothing was replayed: no router of {type(model).__name__} ran inside replay_routing"
        )
