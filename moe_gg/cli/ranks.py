"""The processes of a run: one, or those that `torchrun` started."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from moe_gg.cli.model import ByteModel


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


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
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    dist.destroy_process_group()  # Not after an error: the other ranks may be waiting in a collective.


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

    from moe_gg.layers.expert_parallel import expert_parallel

    everyone = init_device_mesh(device.type, (world_size(),))
    if degree > 1:
        mesh = init_device_mesh(device.type, (world_size() // degree, degree), mesh_dim_names=("dp", "ep"))
        expert_parallel(model, mesh["ep"])
        for layer in model.moe_layers():
            fully_shard(layer.experts, mesh=mesh["dp"])
    for block in model.blocks:
        fully_shard(block, mesh=everyone)
    fully_shard(model, mesh=everyone)
