"""A packed model under DDP and FSDP2: its saves, and a swapped model's balance."""

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moe_gg

pytest.importorskip("transformers")
import tiny_models  # noqa: E402
from batches import batch  # noqa: E402


def packed():
    model = tiny_models.build("ernie4_5_moe", use_cache=False)  # its selection bias is a Parameter
    moe_gg.swap(model, experts="nvfp4")
    return model


def train_and_save(folder):
    want, rank = packed(), dist.get_rank()
    for seed in range(2):
        want(**batch("right", seed=seed))
    for name, stats in moe_gg.routing_stats(want).items():
        bias = want.get_submodule(name).gate.moe_statics.e_score_correction_bias
        bias += 0.01 * (stats.load.sum() - stats.load * len(stats.load)).sign()
    for wrapper in "ddp", "fsdp":
        model = wrapped = packed()
        if wrapper == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            whole = {p for p in model.parameters() if p.dtype == torch.uint8 and torch.__version__ < "2.13"}
            for module in *model.model.layers, model:
                fully_shard(module, mesh=init_device_mesh("cpu", (2,)), ignored_params=whole)
        wrapped(**batch("right", seed=rank)).loss.backward()
        moe_gg.update_balance(wrapped, bias_rate=0.01)
        model.save_pretrained(folder / wrapper, is_main_process=rank == 0)
        state = get_model_state_dict(
            wrapped, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        if rank == 0:  # as `Trainer` saves
            model.save_pretrained(folder / f"gathered_{wrapper}", state_dict=state)
            for name in wrapper, f"gathered_{wrapper}":
                saved = moe_gg.from_pretrained(folder / name)
                torch.testing.assert_close(saved.state_dict(), want.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_all_ranks_move_the_bias_alike_and_save_the_whole_model(tmp_path):
    on_ranks(2, train_and_save, tmp_path)
