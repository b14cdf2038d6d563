"""A compiled model over two ranks, against an eager one in one process."""

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

pytest.importorskip("transformers")
from batches import batch, pair  # noqa: E402


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)  # as Trainer has it


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in *model.model.layers, [model.model.norm, model.lm_head], model:
        fully_shard(module, mesh=mesh)
    return model


def gradients_of_two_steps(model, batches):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), []
    for reads_logits in False, True:
        for given in batches:
            out = model(**given)
            ((out.logits[0].square().mean() if reads_logits else out.loss) / len(batches)).backward()
        grads = [p.grad for p in model.parameters()]
        seen += [each.full_tensor() if isinstance(each, DTensor) else each.clone() for each in grads]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def compare():
    batches = [batch("right", seed=rank, length=40 + rank) for rank in range(2)]
    want = gradients_of_two_steps(pair()[0], batches)
    for spread in ddp, fsdp:
        _, ours, report = pair(backend="aot_eager", checkpointing=1)
        got = gradients_of_two_steps(spread(ours), batches[dist.get_rank() :][:1])
        errors = [relative_error(*each) for each in zip(got, want, strict=True)]
        assert max(errors) < 1e-4 and "stock" not in str(report), (spread.__name__, errors, report)


@pytest.mark.slow
def test_ddp_and_fsdp2():
    on_ranks(2, compare)
