"""Gradients added in place reach DDP's reduction."""

import contextlib
import copy
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch import nn

import moe_gg
from moe_gg.layers.experts import projection


def compare():
    plain, xs = moe_gg.MoE(32, 16, 4, 2), torch.randn(3, 2, 9, 32)
    plain(xs).square().sum().div(2).backward()
    for views, unused, syncs in itertools.product([False, True], repeat=3):
        layer = copy.deepcopy(plain)
        layer.zero_grad()
        model = nn.parallel.DistributedDataParallel(
            layer, gradient_as_bucket_view=views, find_unused_parameters=unused
        )
        for _ in range(2):  # DDP rebuilds its buckets after the first step
            layer.zero_grad()
            spy = mock.patch.object(projection, "wgrad", wraps=projection.wgrad)
            with moe_gg.reuse_weight_casts(model, accumulate=True), spy as products:
                for i, x in enumerate(xs[:, dist.get_rank()]):
                    with contextlib.nullcontext() if syncs or i == 2 else model.no_sync():
                        model(x).square().sum().backward()
            assert sum(isinstance(call.args[4], torch.Tensor) for call in products.call_args_list) == 4
            for got, want in zip(layer.parameters(), plain.parameters(), strict=True):
                assert relative_error(got.grad, want.grad) < 1e-5, (views, unused, syncs)


def test_ddp_averages_what_was_added_in_place():
    on_ranks(2, compare)
