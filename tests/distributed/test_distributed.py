"""Several ranks against one process on the same global batch: expert parallelism, FSDP2 and DDP."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from support import relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import moe_gg

DIM, EXPERTS, TOP_K = 32, 8, 3
# Each rank's tokens, and whether all of them go to rank 0's experts.
BATCHES = {
    "even": ([12, 12, 12, 12], False),
    "uneven": ([3, 21, 1, 9], False),
    "a rank with no tokens": ([17, 0, 0, 5], False),
    "ranks whose experts get none": ([7, 9, 4, 6], True),
    "ranks with no work at all": ([5, 0, 0, 0], True),
}


class Model(nn.Module):
    def __init__(self, recipe="bf16", backend="torch", recompute=False):
        super().__init__()
        options = {"routing": moe_gg.RoutingConfig(bias_rate=0.01), "recipe": recipe, "backend": backend}
        self.inlet = nn.Linear(DIM, DIM)
        self.layers = nn.ModuleList(
            [
                moe_gg.MoE(DIM, 48, EXPERTS, TOP_K, bias=True, shared_hidden_dim=16, **options),
                moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, activation="relu2", **options),
            ]
        )
        self.recompute = recompute

    def forward(self, x, ids):
        x = self.inlet(x)
        for layer in self.layers:
            if self.recompute:
                x = x + checkpoint(layer, x, expert_ids=ids, use_reentrant=False)
            else:
                x = x + layer(x, expert_ids=ids)
        return x.sin().sum()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def experts_alone(model):
    moe_gg.expert_parallel(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def experts_and_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "ep"))
    moe_gg.expert_parallel(model, mesh["ep"])
    for layer in model.layers:
        fully_shard(layer.experts, mesh=mesh["dp"])
    return fsdp(model)


def three_steps(model, batch, part, factor, replay, group):
    """The losses, clipping norms and gradients of three SGD steps, then the weights and selection biases."""
    sizes, lopsided = batch
    tokens = sum(sizes[: dist.get_world_size()])
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    seen = []
    for _ in range(3):
        x = torch.randn(tokens, DIM, generator=generator)
        ids = torch.randint(2 if lopsided else EXPERTS, (tokens, TOP_K), generator=generator)
        loss = model(x[part], ids[part] if lopsided or replay else None) / tokens
        (loss * factor).backward()
        loss = loss.detach()
        dist.all_reduce(loss, group=group)
        seen += [loss, *(whole(weight.grad).clone() for weight in model.parameters())]
        clip = moe_gg.clip_grad_norm_ if group is None else nn.utils.clip_grad_norm_
        seen.append(clip(model.parameters(), 0.5))
        assert seen[-1] > 0.5, "clipping had no effect"
        optimizer.step()
        optimizer.zero_grad()
        moe_gg.update_balance(model, group)
    return seen + [whole(tensor) for tensor in model.state_dict().values()]


def compare(spread, batches, tolerance, options):
    rank, size = dist.get_rank(), dist.get_world_size()
    alone, _ = dist.new_subgroups(1)
    replay = "recipe" in options  # Rounding may flip a close choice.
    for name in batches:
        sizes, _ = batch = BATCHES[name]
        model = Model(**options)
        want = three_steps(copy.deepcopy(model), batch, slice(None), 1, replay, alone)
        part = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        got = three_steps(spread(model), batch, part, size, replay, None)
        errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
        assert max(errors) < tolerance, (name, errors)


@pytest.mark.slow_except("experts_and_fsdp-2")
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("spread", [ddp, fsdp, experts_alone, experts_and_fsdp])
def test_ranks_equal_one_process(spread, size):
    on_ranks(size, compare, spread, list(BATCHES), 2e-5, {})


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_fp8_agrees_within_its_own_error(size):
    """Weight gradients differ, since blocks of tokens do; one fp8 product is off by 0.037."""
    on_ranks(size, compare, experts_and_fsdp, ["a rank with no tokens"], 0.06, {"recipe": "fp8"})


@pytest.mark.slow
def test_activation_checkpointing_repeats_the_exchange():
    on_ranks(2, compare, experts_and_fsdp, ["uneven"], 2e-5, {"recompute": True})


def output_and_gradients(layer, x, **options):
    out = layer(x, **options)
    return [whole(t) for t in (out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()]))]


def triton_step():
    """Rank 1 has no tokens, and then its experts get none either."""
    layers = [moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, bias=True)]
    layers.append(copy.deepcopy(layers[0]))
    layers[1].experts.backend = "triton"
    for layer in layers:
        moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    x = torch.randn([9, 0][dist.get_rank()], DIM, requires_grad=True)
    for experts in (EXPERTS, 2):
        ids = torch.randint(experts, (len(x), TOP_K))
        want, got = (output_and_gradients(layer, x, expert_ids=ids) for layer in layers)
        assert max(map(relative_error, got, want)) < 1e-5


@pytest.mark.slow
def test_the_triton_kernels_do_the_local_work(device):
    if device == "cuda":
        pytest.skip("on a GPU, the NCCL test covers this")
    on_ranks(2, triton_step)


def count_rows():
    layer = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K)
    plain = copy.deepcopy(layer)
    moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    assert layer.experts.down_proj.to_local().shape == (4, DIM, 16)
    assert list(layer.state_dict()) == list(plain.state_dict())
    x, weights = torch.randn(4, DIM), torch.rand(4, TOP_K)
    ids = torch.tensor([[0, 1, 2], [3, 4, 5], [-1, 8, 7], [-1, 99, -9]])
    want = plain.experts(x, ids, weights)
    with mock.patch(
        "moe_gg.layers.parallel.expert_parallel.moe_experts", wraps=moe_gg.moe_experts
    ) as local_work:
        assert relative_error(layer.experts(x, ids, weights), want) < 1e-6
    assert len(local_work.call_args.args[0]) == 2 * 2  # Two tokens from each rank, for four or three slots.
    assert local_work.call_args.kwargs["_max_rows"] == 2 * [4, 3][dist.get_rank()]


def test_a_token_goes_to_a_rank_once_and_a_skipped_slot_nowhere():
    on_ranks(2, count_rows)


def partly_frozen():
    """Forward takes three collectives, and backward only those that some gradient needs."""
    layer = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K).experts
    plain, ids = copy.deepcopy(layer), torch.randint(EXPERTS, (7, TOP_K))
    moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    for needs in itertools.product([False, True], repeat=2):
        x, p = torch.randn(DIM, 7).t().requires_grad_(needs[0]), torch.rand(7, TOP_K).requires_grad_(needs[1])
        results = []
        for each in layer, plain:
            leaves = [t for t in (x, p, each.down_proj) if t.requires_grad]
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
                results.append(torch.autograd.grad(each(x, ids, p).sum(), leaves))
            assert exchanges.call_count == (4 + sum(needs)) * (each is layer)
        assert max(map(relative_error, map(whole, results[0]), results[1])) < 1e-5
    with pytest.raises(ValueError, match=r"expert_weights must be \[T, K\]"):
        layer(x, ids, p[:, 1:])
    with pytest.raises(ValueError, match=r"expert_ids must be \[T, K\]"):
        layer(x[1:], ids, p)


def test_only_the_gradients_that_are_needed_travel():
    on_ranks(2, partly_frozen)


def from_meta():
    layer = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, recipe="fp8", device="meta")
    moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    plain = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, recipe="fp8")
    set_model_state_dict(
        layer.to_empty(device="cpu"), plain.state_dict(), options=StateDictOptions(full_state_dict=True)
    )
    x = torch.randn(10, DIM, requires_grad=True)
    want = output_and_gradients(plain, x)
    with moe_gg.reuse_weight_casts(layer):
        for module in (layer, torch.compile(layer, backend="aot_eager")):
            assert max(map(relative_error, output_and_gradients(module, x), want)) < 0.01


@pytest.mark.slow
def test_a_layer_built_on_meta_loads_reuses_its_casts_and_compiles():
    on_ranks(2, from_meta)


def averaged_twice():
    """Only the first rank has the right router, and the loop averages its gradient itself too."""
    layer, x = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, shared_hidden_dim=8), torch.randn(2, 9, DIM)
    layer.router.selection_bias.normal_()
    plain = copy.deepcopy(layer)
    if dist.get_rank() > 0:
        layer.router.reset_parameters()
    moe_gg.expert_parallel(layer, init_device_mesh("cpu", (2,)))
    layer(x[dist.get_rank()]).square().mean().backward()
    dist.all_reduce(layer.router.weight.grad.div_(2))
    plain(x).square().mean().backward()
    for got, want in zip(layer.parameters(), plain.parameters(), strict=True):
        assert relative_error(whole(got.grad), want.grad) < 1e-5


def test_other_parameters_start_equal_and_may_be_averaged_again():
    on_ranks(2, averaged_twice)


def drawn_in_shards():
    for spread, reset in itertools.product([experts_alone, fsdp, experts_and_fsdp], [False, True]):
        with torch.device("meta"):
            model = Model()
        layer = spread(model).to_empty(device="cpu").layers[0]
        if reset:
            layer.reset_parameters()
        for weight in map(whole, (layer.router.weight, layer.experts.gate_up_proj, layer.experts.down_proj)):
            assert len(weight.flatten(1).unique(dim=0)) == EXPERTS
            assert weight.std().item() == pytest.approx((3 * weight.shape[-1]) ** -0.5, rel=0.15)
            theirs = weight.detach().clone()
            dist.broadcast(theirs, 0)
            assert torch.equal(theirs, weight)


@pytest.mark.slow
def test_ranks_that_share_a_seed_draw_different_experts():
    on_ranks(2, drawn_in_shards)


def residual_in_place():
    layer, x = moe_gg.MoE(DIM, 16, EXPERTS, TOP_K), torch.randn(2, 5, DIM, requires_grad=True)
    plain = copy.deepcopy(layer)
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    for each in layer, plain:
        each(x).add_(x).square().mean().backward()
    for got, want in zip(layer.parameters(), plain.parameters(), strict=True):
        assert relative_error(whole(got.grad), want.grad) < 1e-5


def test_the_residual_can_be_added_in_place_under_fsdp():
    on_ranks(2, residual_in_place)


def pipeline_stages():
    rank, layer = dist.get_rank(), moe_gg.MoE(DIM, 16, 4, 2, routing=moe_gg.RoutingConfig(bias_rate=0.5))
    stage = nn.ModuleDict({f"layer{rank}": layer})
    layer(torch.randn(3, DIM), expert_ids=torch.tensor([[0, 1]] * 3) + 2 * rank).sum().backward()
    with pytest.raises(ValueError, match="different layers.*group"):
        moe_gg.update_balance(stage)
    moe_gg.update_balance(stage, dist.new_subgroups(1)[0])
    assert layer.router.selection_bias.roll(2 * rank).tolist() == [-0.5, -0.5, 0.5, 0.5]


def test_counts_of_different_layers_are_not_summed():
    on_ranks(2, pipeline_stages)


def unscaled_training():
    mesh, routing = init_device_mesh("cpu", (2,)), moe_gg.RoutingConfig(balance_loss=0.01)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    wrappers = [
        ddp,
        lambda layer: FullyShardedDataParallel(layer, device_id=torch.device("cpu")),
        lambda layer: fully_shard(layer, mesh=mesh),
        lambda layer: fully_shard(layer, mesh=mesh, mp_policy=policy),
    ]
    for wrap in wrappers:
        model, x = wrap(moe_gg.MoE(DIM, 16, EXPERTS, TOP_K, routing=routing)), torch.randn(9, DIM)
        with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
            model(x)


def test_training_with_no_scale_is_refused_under_ddp_and_fsdp():
    on_ranks(2, unscaled_training)


def test_clipping_takes_one_tensor_and_no_negative_norm():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([3.0, 4.0])
    with pytest.raises(ValueError, match="max_norm"):
        moe_gg.clip_grad_norm_(weight, -1)
    assert moe_gg.clip_grad_norm_(weight, 1) == 5
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])


def refusals():
    mesh = init_device_mesh("cpu", (4,))
    model = nn.Sequential(moe_gg.MoE(DIM, 16, 8, 2), moe_gg.MoE(DIM, 16, 6, 2))
    with pytest.raises(ValueError, match="1.experts has 6 experts, which 4 ranks do not divide"):
        moe_gg.expert_parallel(model, mesh)
    assert not any(isinstance(weight, DTensor) for weight in model.parameters())
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        moe_gg.expert_parallel(model[0], dist.group.WORLD)
    with pytest.raises(ValueError, match="one dimension"):
        moe_gg.expert_parallel(model[0], init_device_mesh("cpu", (2, 2)))
    with pytest.raises(ValueError, match="no moe_gg.MoE"):
        moe_gg.expert_parallel(nn.Linear(2, 2), mesh)
    optimizer = torch.optim.SGD(model[0].parameters())
    moe_gg.expert_parallel(model[0], mesh)
    with pytest.raises(ValueError, match="call expert_parallel first, and make the optimizer after"):
        optimizer.step()
    torch.optim.SGD(model[0].parameters()).step()
    with pytest.raises(ValueError, match="already sharded"):
        moe_gg.expert_parallel(model[0], mesh)


@pytest.mark.slow
def test_what_cannot_be_sharded_is_refused_untouched():
    on_ranks(4, refusals)


@pytest.fixture
def one_nccl_rank(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_one_nccl_rank_equals_the_plain_layer_and_waits_once(one_nccl_rank, recipe):
    plain = moe_gg.MoE(256, 128, EXPERTS, 2, recipe=recipe, device="cuda", dtype=torch.bfloat16)
    layer = copy.deepcopy(plain)
    moe_gg.expert_parallel(layer, one_nccl_rank)
    x = torch.randn(500, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for got, want in zip(output_and_gradients(layer, x), output_and_gradients(plain, x), strict=True):
        assert want.any() and torch.equal(got, want)
    event = torch.cuda.Event
    with mock.patch.object(event, "synchronize", autospec=True, side_effect=event.synchronize) as waits:
        torch.cuda.set_sync_debug_mode("error")  # for any wait but on an event
        try:
            output_and_gradients(layer, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits.call_count == 1
