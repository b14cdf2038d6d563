"""The selection bias, the auxiliary losses and the statistics."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import relative_error
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg import MoE, RoutingConfig

CHECKPOINTING = {
    "plain": lambda layer, x: layer(x),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "non_reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
}


def logits_layer(experts, top_k, device, **routing):
    """A layer whose router's logits are its input."""
    config = RoutingConfig(renormalize=True, **routing)
    layer = MoE(experts, 8, experts, top_k, routing=config, backend="torch", device=device)
    torch.nn.init.eye_(layer.router.weight)
    moe_gg.set_aux_loss_scale(layer, 1)
    return layer


def stats(layer, **options):
    return moe_gg.routing_stats(layer, **options)[""]


def plain_losses(logits_BSE, ids_BSK, score):
    """The Switch loss over all tokens, its mean over sequences, and the z-loss."""
    experts = logits_BSE.shape[-1]
    scores = {"softmax": torch.exp, "sigmoid": torch.sigmoid}.get(score, lambda z: F.softplus(z).sqrt())(
        logits_BSE
    )
    probs = scores / scores.sum(-1, keepdim=True)

    def switch(probs, ids):
        return experts * (ids.flatten().bincount(minlength=experts) / ids.numel() * probs.mean(0)).sum()

    sequences = [switch(*each) for each in zip(probs, ids_BSK, strict=True)]
    z = logits_BSE.logsumexp(-1).square().mean()
    return switch(probs.flatten(0, 1), ids_BSK), sum(sequences) / len(sequences), z


@pytest.mark.slow_except("torch", "softmax-reentrant")
@pytest.mark.parametrize("mode", CHECKPOINTING)
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_auxiliary_gradients_follow_accumulation_and_checkpointing(score, mode, backend, device):
    routing = RoutingConfig(score, balance_loss=0.5, sequence_loss=0.25, z_loss=0.125)
    layer = MoE(16, 8, 4, 2, routing=routing, backend="torch", device=device)
    layer.router.backend = backend
    batches = 2 * torch.randn(2, 3, 35, 16, device=device)
    moe_gg.set_aux_loss_scale(layer, torch.tensor(1024 / 2))
    for x in batches.clone().requires_grad_():
        (0 * CHECKPOINTING[mode](layer, x).sum()).backward()

    weight = layer.router.weight.detach().double().requires_grad_()
    logits = batches.double() @ weight.T
    means = sum(torch.stack(plain_losses(each, each.topk(2).indices, score)) for each in logits) / 2
    (1024 * means @ means.new_tensor([0.5, 0.25, 0.125])).backward()
    found = stats(layer)
    assert relative_error(layer.router.weight.grad, weight.grad) < 1e-5
    assert [found.balance_loss, found.sequence_loss, found.z_loss] == pytest.approx(means.tolist(), rel=1e-5)
    assert torch.equal(found.load, logits.topk(2).indices.flatten().bincount().cpu())


def test_auxiliary_losses_add_to_the_main_gradient_and_scale_after_forward(device):
    x, gradients = torch.randn(12, 4, device=device), []
    for scale in 0.0, 1.0, 3.0:
        torch.manual_seed(1)
        layer = logits_layer(4, 2, device, balance_loss=0.1)
        loss = layer(x).square().sum()
        moe_gg.set_aux_loss_scale(layer, scale)
        loss.backward()
        gradients.append(layer.router.weight.grad)
    main, once, thrice = gradients
    assert main.any() and not torch.equal(once, main)
    assert relative_error(thrice - main, 3 * (once - main)) < 1e-4


@pytest.mark.parametrize(("chosen", "want"), [([0, 0, 0, 0], 4.0), ([0, 1, 2, 3], 1.0)])
def test_balance_loss_of_collapsed_and_even_routing(chosen, want, device):
    layer = logits_layer(4, 1, device, balance_loss=0.01)
    layer(20 * torch.eye(4, device=device)[chosen]).sum().backward()
    assert stats(layer).balance_loss == pytest.approx(want) and stats(layer).z_loss is None


def test_bias_stays_fp32_and_counts_stay_exact_in_a_bf16_layer(device):
    layer = logits_layer(2, 1, device, bias_rate=1e-3)
    layer.router.selection_bias.fill_(0.5001)
    layer.to(torch.bfloat16)
    x = torch.eye(2, device=device, dtype=torch.bfloat16)[[0] * 1001 + [1] * 999]
    for part in x.split(1200):  # the first part alone, or the last, would move it otherwise
        layer(part).sum().backward()
    assert stats(layer, reset=True).load.tolist() == [1001, 999]
    for _ in range(2):  # the second call has no new tokens
        moe_gg.update_balance(layer)
        assert layer.router.selection_bias.tolist() == pytest.approx([0.4991, 0.5011], abs=1e-6)
    assert stats(layer).load.tolist() == [0, 0]


def test_a_bf16_checkpoint_gives_an_fp32_bias():
    layer = logits_layer(2, 1, "cpu")
    state = {
        key: torch.full_like(value, 0.5, dtype=torch.bfloat16) for key, value in layer.state_dict().items()
    }
    layer.load_state_dict(state, assign=True)
    assert layer.router.selection_bias.dtype == torch.float32 and (layer.router.selection_bias == 0.5).all()


def test_the_bias_evens_out_a_skewed_router(device):
    layer = logits_layer(4, 1, device, score="sigmoid", bias_rate=0.01)
    x = torch.randn(256, 4, device=device) + torch.tensor([2.0, 0, 0, -1], device=device)
    loads = []
    for _ in range(40):
        layer.router(x)[1].sum().backward()
        moe_gg.update_balance(layer)
        loads.append(stats(layer, reset=True).load)
    assert loads[0].max() > 180 and loads[-1].max() < 80


@pytest.mark.parametrize("mode", CHECKPOINTING)
@pytest.mark.parametrize("input_trains", [False, True], ids=["no_backward", "backward"])
def test_a_frozen_router_is_counted_once_and_its_bias_stays_still(input_trains, mode, backend, device):
    layer = logits_layer(4, 1, device, bias_rate=0.1, capacity_factor=1.0)
    layer.router.requires_grad_(False).backend = backend
    x = torch.eye(4, device=device)[[0, 0, 0, 1]].requires_grad_(input_trains or mode == "reentrant")
    CHECKPOINTING[mode](layer, x).sum().backward()
    moe_gg.update_balance(layer)
    assert stats(layer).load.tolist() == [3, 1, 0, 0] and stats(layer).dropped == 2
    assert not layer.router.selection_bias.any()


@pytest.mark.slow
def test_a_frozen_router_is_counted_when_compiled(device):
    layer = logits_layer(4, 1, device)
    layer.router.requires_grad_(False)
    x = torch.eye(4, device=device)[[0, 0, 0, 1]]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    checkpoint(compiled, x, use_reentrant=False).sum().backward()
    assert stats(layer).load.tolist() == [3, 1, 0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflowed_pass_leaves_the_statistics_and_the_bias_alone(backend, device):
    clean = logits_layer(4, 2, device, balance_loss=0.1, z_loss=0.1, bias_rate=0.1, capacity_factor=1.0)
    clean.router.backend = backend
    layer, x = copy.deepcopy(clean), torch.randn(16, 4, device=device) + torch.arange(4, device=device)
    layer(torch.full((64, 4), torch.nan, device=device)).sum().backward()
    for each in layer, clean:
        each(x).sum().backward()
        moe_gg.update_balance(each)
    got, want = (vars(stats(each)) for each in (layer, clean))
    assert (
        torch.equal(got.pop("load"), want.pop("load")) and got == want and want["dropped"] and want["z_loss"]
    )
    assert torch.equal(layer.router.selection_bias, clean.router.selection_bias)


def test_the_bias_survives_a_cast_of_its_buffer(device):
    """FSDP1 casts buffers this way, and tells the module nothing."""
    layer = logits_layer(2, 1, device, bias_rate=1e-3)
    layer.router.selection_bias.fill_(0.7501)
    for _ in range(3):
        layer.router.selection_bias.data = layer.router.selection_bias.bfloat16()
        layer(torch.eye(2, device=device)[[0, 0]]).sum().backward()
        moe_gg.update_balance(layer)
    assert layer.router.selection_bias.tolist() == pytest.approx([0.7471, 0.7531], abs=1e-6)


def test_evaluation_adds_no_counts_and_no_auxiliary_gradient(device):
    layer = logits_layer(4, 2, device, z_loss=1.0, capacity_factor=0.5)
    x = torch.randn(8, 4, device=device)
    with torch.no_grad():
        layer(x)
    (0 * layer.eval()(x).sum()).backward()
    found = stats(layer)
    assert not found.load.any() and found.dropped == 0 and found.z_loss is None
    assert not layer.router.weight.grad.any()


def test_counts_are_not_buffers_and_copies_keep_their_own(device):
    model = torch.nn.Sequential(logits_layer(4, 2, device, capacity_factor=0.5))
    assert [name for name, _ in model.named_buffers()] == ["0.router.selection_bias"]
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other(torch.ones(8, 4, device=device)).sum().backward()
        found = moe_gg.routing_stats(other)["0"]
        assert found.load.tolist() == [8, 8, 0, 0] and found.dropped == 12
    assert not moe_gg.routing_stats(model)["0"].load.any()


def test_bad_calls_are_named():
    for call in moe_gg.update_balance, moe_gg.routing_stats, moe_gg.swap, moe_gg.unswap:
        with pytest.raises(TypeError, match="model must be a torch.nn.Module, got list"):
            call([logits_layer(2, 1, "cpu")])
    with pytest.raises(ValueError, match="Linear has no moe_gg.MoE"):
        moe_gg.update_balance(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"RoutingConfig\(bias_rate=0.1\)"):
        moe_gg.update_balance(logits_layer(2, 1, "cpu"), bias_rate=0.1)
    for scale in torch.ones(2), float("nan"):
        with pytest.raises(ValueError, match="scale must be"):
            moe_gg.set_aux_loss_scale(logits_layer(2, 1, "cpu"), scale)


def auxiliary(layer, call):
    """The router's gradient from the auxiliary losses alone, and the sequence loss."""
    layer.zero_grad()
    (0 * call().sum()).backward()
    return layer.router.weight.grad, stats(layer, reset=True).sequence_loss


@pytest.mark.slow_except("torch-plain", "torch-reentrant")
@pytest.mark.parametrize("mode", [*CHECKPOINTING, "compiled"])
def test_packed_documents_have_the_losses_of_padded_ones(mode, backend, device):
    routing = RoutingConfig("sigmoid", sequence_loss=1.0, balance_loss=0.1, z_loss=0.01)
    layer = MoE(16, 8, 8, 2, routing=routing, backend="torch", device=device)
    layer.router.backend = backend
    moe_gg.set_aux_loss_scale(layer, 1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    places = torch.arange(12, device=device).expand(4, -1)
    for lengths in (5, 7, 1, 9), (11, 1, 8, 2), (6, 6, 3, 7):  # by the third call, the launch cache is used
        real = places < torch.tensor(lengths, device=device)[:, None]
        padded = torch.randn(4, 12, 16, device=device) + torch.randn(4, 1, 16, device=device)
        want, want_loss = auxiliary(layer, partial(layer, padded, mask=real))

        x = F.pad(padded[real], (0, 0, 0, 2), value=torch.nan).view(2, 12, 16).requires_grad_()
        positions, mask = F.pad(places[real], (0, 2)).view(2, 12), ~x[..., 0].isnan()
        positions[1, : lengths[2]] += 3  # a row may start within a document
        packed = partial(compiled if mode == "compiled" else layer, mask=mask, position_ids=positions)
        got, loss = auxiliary(layer, partial(CHECKPOINTING.get(mode, CHECKPOINTING["plain"]), packed, x))
        assert relative_error(got, want) < 1e-5 and loss == pytest.approx(want_loss, rel=1e-5)
    assert relative_error(auxiliary(layer, partial(layer, x, mask=mask))[0], want) > 0.1


def test_position_ids_may_be_flat_or_one_row_for_all_and_nothing_else():
    layer, x = MoE(16, 8, 8, 2, routing=RoutingConfig(sequence_loss=1.0)), torch.randn(2, 6, 16)
    moe_gg.set_aux_loss_scale(layer, 1)
    row = torch.tensor([[0, 1, 2, 0, 1, 2]])
    want = auxiliary(layer, partial(layer, x.view(4, 3, 16)))[0]
    for tokens, positions in (x, row), (x, row.repeat(1, 2)[0]), (x.view(12, 16), row.repeat(1, 2).int()):
        got = auxiliary(layer, partial(layer, tokens, position_ids=positions))[0]
        assert relative_error(got, want) < 1e-5
    with pytest.raises(ValueError, match=r"position_ids must have shape \[2, 6\], got \[6, 2\]"):
        layer(x, position_ids=row.repeat(2, 1).T)
    with pytest.raises(TypeError, match="position_ids must be an int32 or int64 tensor; got torch.bool"):
        layer(x, position_ids=row == 0)
