"""Runs a function on several real processes, joined by gloo over loopback, under a time limit."""

import os
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

LIMIT_SECONDS = 180
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

# Ranks fork from a server that has made the slow imports once.
mp.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
)


def _join(rank, size, store, function, args):
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=size)
    torch.manual_seed(0)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *args):
    with tempfile.TemporaryDirectory() as store, mock.patch.dict(os.environ, LOOPBACK):
        world = mp.start_processes(
            _join, (size, store, function, args), size, False, start_method="forkserver"
        )
        deadline = time.monotonic() + LIMIT_SECONDS
        try:
            while not world.join(timeout=1):
                assert time.monotonic() < deadline, f"{function.__name__} hung on {size} ranks"
        finally:
            for process in world.processes:
                process.kill()
