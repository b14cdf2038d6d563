"""Record the experts that each token chooses."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.blocks import Pass, find_blocks, following_passes
from moe_gg.integrations.replay.steering import attached
from moe_gg.runtime.torch_private import in_backward


class RoutingRecord:
    """The experts that a batch chose. `layers` names the MoE layers, in the order of `expert_ids`."""

    def __init__(self, layers: list[str], current: Pass) -> None:
        self.layers, self._pass = layers, current
        self._parts: list[list[Tensor]] = [[] for _ in layers]  # each [batch, some length, K]
        self._lengths = [0] * len(layers)

    @property
    def expert_ids(self) -> Tensor:
        """The ids are int64 [batch, length, MoE layers, K]. Padding, and a layer that never ran, have -1."""
        ran = {n: torch.cat(parts, 1) for n, parts in zip(self.layers, self._parts, strict=True) if parts}
        if not ran:
            raise RuntimeError("nothing has been recorded: run the model inside record_routing")
        first, like = next(iter(ran.items()))
        for name, ids in ran.items():
            if ids.shape != like.shape:
                raise ValueError(
                    f"the layers' records do not fit one tensor: [batch, length, K] is {list(like.shape)} "
                    f"in {first} and {list(ids.shape)} in {name}"
                )
        free = torch.full_like(like, -1)
        return torch.stack([ran.get(name, free).to(like.device) for name in self.layers], 2)

    def _note(self, index: int, tokens: tuple[int, int], ids_TK: Tensor, _: int) -> Tensor:
        if self._pass.interleaved:
            raise ValueError(
                "record_routing follows one batch of sequences, but the model alternates between caches, as "
                "generate() does with guidance_scale"
            )
        ids, parts = ids_TK.to(torch.int64, copy=True).unflatten(0, tokens), self._parts[index]
        if (real := self._pass.real(*tokens)) is not None:
            ids = ids.where(real.to(ids.device)[..., None], -1)
        known = self._lengths[index]
        start = known if self._pass.start is None else self._pass.start
        if start < known:  # new sequences, or a cache that has been cut back
            parts[:] = [torch.cat(parts, 1)[:, :start]] if start else []
        elif start > known:  # a cache that was filled before the recording
            parts.append(ids.new_full((len(ids), start - known, ids.shape[2]), -1))
        if parts and len(parts[0]) != len(ids):
            raise ValueError(
                f"{self.layers[index]} got a batch of {len(ids)} after one of {len(parts[0])}. A record "
                "follows one batch of sequences: open record_routing again for the next"
            )
        parts.append(ids)
        self._lengths[index] = start + tokens[1]
        return ids_TK


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record the routing of one batch of sequences, through a forward pass or `generate()`.

    A transformers model's cache says where a pass belongs, so a pass without one replaces the record.
    In any other model, each call of a layer continues its sequences.
    """
    blocks = find_blocks(model)
    with following_passes(model, blocks) as current:
        record = RoutingRecord([block.name for block in blocks], current)
        with attached(blocks, record._note, lambda: not in_backward()):  # a recomputation adds nothing
            yield record
