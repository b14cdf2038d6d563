"""The language-model loss in chunks of tokens, with its gradient made in the same pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gg.integrations.step.hooks import foreign_hook
from moe_gg.integrations.step.logits import Adjustments, DeferredLogits, Head, adjusted
from moe_gg.layers.checks import autocast_dtype
from moe_gg.layers.modules import attributes, origin
from moe_gg.runtime.torch_private import is_under_fsdp, version_of

CHUNK = 2**28  # logits that exist at a time: 1,664 of Qwen3's tokens, enough for the GEMMs' full speed
ChunkLoss = Callable[..., tuple[Tensor, Tensor | None]]


def obstacle(model: Any) -> str | None:
    """Say why the model's loss needs whole logits."""
    head = model.get_output_embeddings()
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return f"the output head is a {type(head).__name__}, or has been wrapped, and is no plain nn.Linear"
    if source := foreign_hook([head]):
        return f"the output head has a hook from {source}"
    if (autocast_dtype(head.weight) or head.weight.dtype) == torch.float16:
        return "in fp16, a gradient made before the loss scale would underflow"
    function = model.loss_function
    if origin(function) != "transformers.loss.loss_utils" or function.__name__ != "ForCausalLMLoss":
        return "the loss is not transformers' causal one"
    return None


def summary(reason: str | None) -> str:
    """Return the report's line, given the obstacle if there is one."""
    return f"as stock: {reason}" if reason else "in chunks, with logits made only if they are read"


def chunk_loss(
    logits: Tensor, targets: Tensor, adjustments: Adjustments, differentiate: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the summed cross-entropy of a chunk, and its gradient."""
    values, slope = adjusted(logits, adjustments)
    values, hit = values.float(), torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    totals = values.logsumexp(1, keepdim=True)
    loss = (totals - values.gather(1, targets[:, None])).sum()
    return loss, (((values - totals).exp() - hit.float()) * slope).to(logits.dtype) if differentiate else None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        of_chunk: Any,
        needs: list[bool],
    ) -> Tensor:
        d_hidden = torch.empty_like(hidden) if needs[0] else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if needs[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
        total, step = hidden.new_zeros((), dtype=torch.float32), max(128, CHUNK // len(weight) // 128 * 128)
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            loss, d_logits = of_chunk(
                F.linear(hidden[rows], weight, bias), targets[rows], differentiate=any(needs)
            )
            total += loss
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[rows])
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del d_logits
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # Not as a scalar, which would be rounded to the gradient's dtype.
        return (
            *(None if each is None else each * d_total[None] for each in ctx.saved_tensors),
            None,
            None,
            None,
        )


def next_labels(
    labels: Tensor, ignore_index: int = -100, shift_labels: Tensor | None = None, **_: object
) -> Tensor:
    """Return each position's target, as transformers' causal loss takes it from these arguments."""
    return F.pad(labels, (-1, 1), value=ignore_index) if shift_labels is None else shift_labels


def _defer(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Stand in for the head, unless its weight is sharded."""
    dtype = autocast_dtype(hidden) or hidden.dtype
    if hasattr(head.weight, "placements") or hasattr(head.weight, "ds_shape"):
        return nn.Linear.forward(head, hidden)
    # The logits may be read after an optimizer's step, or after FSDP has freed the weight.
    copy = head.weight.requires_grad or is_under_fsdp(head)
    weight, bias = (t if t is None else t.to(dtype, copy=copy) for t in (head.weight, head.bias))
    return DeferredLogits.of(
        Head(hidden.to(dtype), weight, bias), torch.is_grad_enabled(), version_of(weight)
    )


@contextlib.contextmanager
def without_logits(
    model: Any, given: dict[str, Any], targets: Tensor, scored: Tensor, of_chunk: ChunkLoss
) -> Iterator[None]:
    """Inside, the model's own forward gets deferred logits, and a loss function that needs no others.

    `targets` and `scored`, which marks the positions that have a target, lie on the host.
    """
    stock, head = model.loss_function, model.get_output_embeddings()
    rows = scored.flatten().nonzero()[:, 0]
    wanted = targets.flatten()[rows]
    if (bad := wanted[(wanted < 0) | (wanted >= head.out_features)]).numel():
        raise ValueError(f"labels hold {int(bad[0])}, which is not in the vocabulary of {head.out_features}")
    rows, wanted = torch.stack([rows, wanted]).to(given["labels"].device)  # now, while the device is idle

    def loss_function(
        logits: Tensor, labels: Tensor, vocab_size: int, *args: object, **options: Any
    ) -> Tensor:
        same = (
            labels is given["labels"]
            and options.get("shift_labels") is given.get("shift_labels")
            and not args
        )
        deferred = isinstance(logits, DeferredLogits) and logits.computed is None
        if not (same and deferred and len(rows) and logits.numel() == targets.numel() * vocab_size):
            return stock(logits, labels, vocab_size, *args, **options)
        assert isinstance(logits, DeferredLogits)
        hidden, weight, bias, adjustments = logits.head
        tensors = hidden.flatten(0, -2).index_select(0, rows.to(hidden.device)), weight, bias
        needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
        with torch.autocast(hidden.device.type, enabled=False):
            of_adjusted = partial(of_chunk, adjustments=adjustments)
            total = _Loss.apply(*tensors, wanted.to(hidden.device), of_adjusted, needs)
        count = options.get("num_items_in_batch")
        return total / (count.to(total.device) if isinstance(count, Tensor) else count or len(rows))

    with attributes(head, forward=partial(_defer, head)), attributes(model, _loss_function=loss_function):
        yield
