"""The processes of a run: one, or those that `torchrun` started."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from moe_gg.cli.train.model import ByteModel


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)


class _OnEveryRank(ValueError):
    """An error that all ranks raise at the same point, so that none is left waiting."""


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all ranks at the end of the block. A ValueError or OSError on one is raised on all."""
    if not dist.is_initialized():
        yield
        return
    failure = None
    try:
        yield
    except (ValueError, OSError) as error:
        failure = error
    messages: list[str | None] = [None] * world_size()
    dist.all_gather_object(messages, failure and str(failure))
    for message in messages:
        if message is not None:
            raise _OnEveryRank(message) from failure


def summed(value: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def own_part(batch: Tensor) -> Tensor:
    return batch.tensor_split(world_size())[rank()]


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins torchrun's process group for the length of the block, if this process belongs to one."""
    if "LOCAL_RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if index >= count:
            raise ValueError(
                f"process {index} has no GPU of its own; --nproc-per-node can be {count} at most"
            )
        torch.cuda.set_device(index)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    except _OnEveryRank:  # After any other error, some ranks may be waiting in a collective.
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def shard(model: ByteModel, degree: int, device: torch.device) -> None:
    """Splits the experts over groups of `degree` ranks, then shards every weight with FSDP2."""
    if world_size() % degree:
        raise ValueError(
            f"train.expert_parallel ({degree}) must divide the number of processes ({world_size()}); "
            "start them with torchrun --nproc-per-node N -m moe_gg train"
        )
    if not dist.is_initialized():
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from moe_gg.layers.parallel.expert_parallel import expert_parallel

    everyone = init_device_mesh(device.type, (world_size(),))
    if degree > 1:
        mesh = init_device_mesh(device.type, (world_size() // degree, degree), mesh_dim_names=("dp", "ep"))
        expert_parallel(model, mesh["ep"])
        for layer in model.moe_layers():
            fully_shard(layer.experts, mesh=mesh["dp"])
    for block in model.blocks:
        fully_shard(block, mesh=everyone)
    fully_shard(model, mesh=everyone)
