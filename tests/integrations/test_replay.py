"""`record_routing` and `replay_routing`, on moe_gg's own layers and on transformers' models."""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg import MoE, RoutingConfig, record_routing, replay_routing

tiny_models = pytest.importorskip("tiny_models")

REFUSED = {
    "phimoe": r"model\.layers\.0\.mlp \(PhimoeSparseMoeBlock\).*does not choose with topk",
    "jetmoe": r"model\.layers\.0\.self_attention\.experts \(JetMoeMoA\).*outside its forward",
}
if tuple(map(int, pytest.importorskip("transformers").__version__.split(".")[:2])) >= (5, 27):
    REFUSED["longcat_flash"] = r"model\.layers\.0\.mlp \(LongcatFlashMoE\).*other ids"


class Stack(nn.Module):
    def __init__(self, backend="torch", reentrant=None, **routing):
        super().__init__()
        options = {"routing": RoutingConfig(**routing), "shared_hidden_dim": 8, "backend": "torch"}
        self.layers, self.reentrant = nn.ModuleList(MoE(16, 8, 8, 2, **options) for _ in range(2)), reentrant
        for layer in self.layers:
            layer.router.backend = backend
        moe_gg.set_aux_loss_scale(self, 1)

    def forward(self, x, expert_ids=None, **options):
        for index, layer in enumerate(self.layers):
            if self.reentrant is not None:
                x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
            else:
                x = x + layer(
                    x, expert_ids=None if expert_ids is None else expert_ids[:, :, index], **options
                )
        return x


def results(model, *inputs, **options):
    """The output, then every gradient."""
    model.zero_grad()
    out = model(*inputs, **options)
    out = getattr(out, "logits", out)
    out.square().mean().backward()
    return [out.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def recorded(model, *inputs, **options):
    with record_routing(model) as routing:
        got = results(model, *inputs, **options)
    return routing.expert_ids, got


def same_bits(got, want):
    return all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def worst(got, want):
    return max(relative_error(a, b) for a, b in zip(got, want, strict=True))


def perturb_routers(model):
    routers = [p for name, p in model.named_parameters() if re.search(r"\b(router|gate)\.", name)]
    for weight in routers:
        weight.data += 0.1 * torch.randn_like(weight)
    return [weight for weight in routers if weight.requires_grad]


def swapped(family, **overrides):
    model = tiny_models.build(family, **overrides)
    moe_gg.swap(model)
    return model


def tokens(*shape):
    return torch.randint(3, tiny_models.VOCAB, shape)


@pytest.fixture
def received(monkeypatch):
    """What swapped experts are given, call by call: each token's sorted ids, or else the rows by expert."""
    from moe_gg.integrations.swap import forward as running

    calls, fused, product = [], running.moe_experts, running.grouped_gemm

    def moe_experts(x, ids, weights, *args, **options):
        assert weights.all()
        calls.append(ids.reshape(-1, tiny_models.TOP_K).sort().values)
        return fused(x, ids, weights, *args, **options)

    def grouped_gemm(*args, **options):
        calls.append(
            options["sizes"] if "sizes" in options else options["ends"].diff(prepend=torch.tensor([0]))
        )
        return product(*args, **options)

    monkeypatch.setattr(running, "moe_experts", moe_experts)
    monkeypatch.setattr(running, "grouped_gemm", grouped_gemm)
    return calls


def went_to(calls, expert_ids):
    layers = expert_ids.flatten(0, 1).sort().values.unbind(1)
    wanted = [layer for layer in layers for _ in range(len(calls) // len(layers))]
    return bool(calls) and all(
        torch.equal(got, want if got.dim() == 2 else want.flatten().bincount(minlength=len(got)))
        for got, want in zip(calls, wanted, strict=True)
    )


@pytest.mark.parametrize("routing", [{}, {"score": "sigmoid", "capacity_factor": 1.0, "sequence_loss": 0.1}])
def test_a_layers_own_record_changes_no_bit(routing, backend, device):
    model, x = Stack(backend, **routing).to(device), torch.randn(2, 9, 16, device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [5]], device=device)
    want = results(model, x, mask=mask)
    ids, while_recording = recorded(model, x, mask=mask)
    assert ids.shape == (2, 9, 2, 2) and (ids[mask] >= 0).all() and (ids[~mask] == -1).all()
    with replay_routing(model, ids):
        assert same_bits(results(model, x, mask=mask), want) and same_bits(while_recording, want)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_layers_take_the_recorded_experts_and_their_routers_learn(reentrant, device):
    model, x = Stack(reentrant=reentrant).to(device), torch.randn(2, 9, 16, device=device, requires_grad=True)
    ids, _ = recorded(model, x)
    routers = perturb_routers(model)
    plain = copy.deepcopy(model)
    plain.reentrant = None
    free_ids, free = recorded(plain, x)
    ids[1, 4:] = -1
    want = results(plain, x, ids.where(ids >= 0, free_ids))
    with replay_routing(model, ids.cpu().to(torch.int16)):
        assert worst(results(model, x), want) < 1e-5 < 0.1 < worst(free, want)
    assert all(weight.grad.any() for weight in routers)
    assert worst(results(model, x), free) < 1e-5

    with replay_routing(model, ids):
        loss = model(x).sum()
    if reentrant is not None:
        with pytest.raises(RuntimeError, match="backward came after replay_routing"):
            loss.backward()


def test_a_decoding_loop_of_ones_own_continues_the_record():
    model, x = Stack().eval(), torch.randn(2, 6, 16)
    with torch.no_grad(), record_routing(model) as routing:
        for part in x.split([4, 1, 1], 1):
            model(part)
        with pytest.raises(ValueError, match="layers.0 got a batch of 1 after one of 2"):
            model(x[:1])
    assert routing.layers == ["layers.0", "layers.1"]
    assert torch.equal(routing.expert_ids, recorded(model, x)[0])


@pytest.mark.slow
def test_a_model_that_was_compiled_before_is_steered_too():
    model, x = Stack(), torch.randn(2, 9, 16)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    free = results(compiled, x)
    ids = (recorded(compiled, x)[0] + 1) % 8
    with replay_routing(compiled, ids):
        got = results(compiled, x)
    assert worst(got, results(model, x, ids)) < 1e-5 < 0.1 < worst(got, free)
    assert same_bits(results(compiled, x), free)


@pytest.mark.slow_except("mixtral", "deepseek_v2", "phimoe")
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_each_family_takes_the_recorded_experts_or_is_refused_by_name(family, received):
    model, inputs = swapped(family).eval(), {"input_ids": tokens(2, 12), "use_cache": False}
    if family in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[family]):
            with replay_routing(model, (recorded(model, **inputs)[0] + 1) % 8):
                model(**inputs)
        return
    received.clear()  # of swap's probes
    ids, want = recorded(model, **inputs)
    assert went_to(received, ids) and same_bits(results(model, **inputs), want)
    with replay_routing(model, ids):
        assert same_bits(results(model, **inputs), want)

    routers = perturb_routers(model)
    assert not torch.equal(recorded(model, **inputs)[0].sort().values, ids.sort().values)
    received.clear()
    with replay_routing(model, ids):
        got = results(model, **inputs)
    assert went_to(received, ids) and all(p.grad.any() for p in routers if p.dim() == 2 and len(p) > 1)
    moe_gg.unswap(model)
    with replay_routing(model, ids):
        assert relative_error(results(model, **inputs)[0], got[0]) < 1e-4


def test_replayed_experts_are_weighted_by_the_current_scores():
    model, ids = swapped("mixtral"), torch.rand(2, 5, 2, 8).argsort()[..., :2]
    block, seen = model.model.layers[1].mlp, []
    block.experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    with replay_routing(model, ids):
        model(tokens(2, 5))
    x, _, weights = seen
    want = (x @ block.gate.weight.T).gather(1, ids[:, :, 1].flatten(0, 1)).softmax(-1)
    assert relative_error(weights, want) < 1e-6


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize(
    "family",
    "mixtral qwen3_moe qwen3_next deepseek_v3 glm4_moe gpt_oss olmoe granitemoe lfm2_moe minimax".split(),
)
def test_the_record_of_a_left_padded_generation_replays_in_one_pass(family, received):
    model, prompts = swapped(family).eval(), tokens(3, 6)
    mask = (torch.arange(6) >= torch.tensor([[0], [2], [5]])).long()
    sampling = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4}
    received.clear()
    with record_routing(model) as routing:
        sequences = model.generate(prompts * mask, **sampling)
    steps = [torch.cat([call.view(3, -1, 2) for call in received[layer::2]], 1) for layer in range(2)]
    went, ids, real = (
        torch.stack(steps, 2),
        routing.expert_ids,
        nn.functional.pad(mask, (0, 3), value=1).bool(),
    )
    assert torch.equal(ids[real].sort().values, went[real]) and (ids[~real] == -1).all()

    perturb_routers(model)
    received.clear()
    with replay_routing(model, nn.functional.pad(ids, (0, 0, 0, 0, 0, 1), value=-1)):
        model(sequences, attention_mask=nn.functional.pad(mask, (0, 4), value=1))
    assert torch.equal(torch.stack(received, 1).view(3, 10, 2, 2)[:, :9][real], went[real])
    if family != "minimax":  # whose first pass is given no cache, and so must cover all the ids
        with replay_routing(model, ids):
            model.generate(prompts * mask, **sampling)
        assert torch.equal(torch.stack(received[-2:], 1), went[:, -1])


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}]
)
def test_other_ways_to_generate_give_the_same_record(options):
    model, prompt = swapped("mixtral").eval(), tokens(1, 3).repeat(1, 3)
    with record_routing(model) as routing:
        sequence = model.generate(prompt, max_new_tokens=6, **options)
    length = sequence.shape[1] - 1
    assert torch.equal(routing.expert_ids[:, :length], recorded(model, sequence[:, :length])[0])


@pytest.mark.slow_except("stock")
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", ["stock", "packed_under_lora"])
def test_checkpointed_models_replay(kind, reentrant):
    model, inputs = tiny_models.build("qwen3_moe"), {"input_ids": tokens(2, 12), "use_cache": False}
    moe_gg.swap(model, **{"skip": [0]} if kind == "stock" else {"experts": "nvfp4"})
    if kind != "stock":
        peft, targets = pytest.importorskip("peft"), ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    own, free = recorded(model, **inputs)
    with replay_routing(model, (own + 1) % 8):
        want = results(model, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(recorded(model, **inputs)[0], own)
    with replay_routing(model, (own + 1) % 8):
        assert worst(results(model, **inputs), want) < 1e-5 < 0.1 < worst(free, want)
        late = model(**inputs).logits.sum()
    with pytest.raises(RuntimeError, match="backward came after replay_routing"):
        late.backward()


@pytest.mark.parametrize("own", [True, False])
def test_wrong_ids_are_refused_and_the_model_is_left_as_it_was(own):
    model, x = (Stack(), torch.randn(2, 5, 16)) if own else (swapped("mixtral"), tokens(2, 5))
    ids, want = recorded(model, x)
    for wrong, message in [
        (ids.float(), "expert_ids must be a tensor of integers"),
        (ids[0], r"\[batch, length, MoE layers, K\].*got \[5, 2, 2\]"),
        (ids.repeat(1, 1, 2, 1), "has 2 MoE layers"),
        (ids[..., :1], r"has 1 experts a token, but \S*layers.0\S* chooses 2"),
        (ids[:, :4], "2 sequences of 4 tokens, but .* got 2 of 5"),
        (ids.repeat(1, 2, 1, 1), "2 sequences of 10 tokens"),
        (ids.transpose(0, 1), "5 sequences of 2 tokens"),
        (ids.index_fill(2, torch.tensor(1), 8), r"holds 8 for \S*layers.1\S*, which has 8 experts"),
        (ids.index_fill(1, torch.tensor(1), -2), "holds -2"),
        (ids.index_fill(3, torch.tensor(1), -1), "some of a token's K slots"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message), replay_routing(model, wrong):
            model(x)
    with pytest.raises(RuntimeError, match="nothing was replayed"), replay_routing(model, ids):
        pass
    with record_routing(model) as routing:
        with pytest.raises(RuntimeError, match="already being recorded"), replay_routing(model, ids):
            pass
    with pytest.raises(RuntimeError, match="nothing has been recorded"):
        _ = routing.expert_ids
    assert same_bits(results(model, x), want) and not torch.overrides.has_torch_function((x,))


def test_an_own_layer_beside_foreign_experts_hides_neither():
    block = swapped("mixtral").model.layers[0].mlp
    block.extra = MoE(64, 8, 4, 2)
    with record_routing(block) as routing:
        block.extra(block(torch.randn(1, 3, 64)))
    assert routing.layers == ["MixtralSparseMoeBlock", "extra"] and (routing.expert_ids >= 0).all()


def test_what_cannot_be_followed_is_refused():
    model = swapped("mixtral")
    with pytest.raises(ValueError, match="beam search"), record_routing(model):
        model.generate(tokens(1, 4), num_beams=2, max_new_tokens=3)
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], (out[2] + 1) % 8))
    with pytest.raises(ValueError, match="layers.1.mlp .*other ids than those"), record_routing(model):
        model(tokens(1, 4))
    with pytest.raises(ValueError, match="Linear has no moe_gg.MoE"), record_routing(nn.Linear(2, 2)):
        pass


def test_the_documented_example_trains_the_routers():
    page = (Path(__file__).parents[2] / "docs/routing.md").read_text(encoding="utf-8")
    model, prompts = swapped("mixtral"), tokens(2, 4)
    names = {"model": model, "prompts": prompts, "prompt_mask": torch.ones_like(prompts)}
    exec(re.search(r"```python\n(with moe_gg.record_routing.*?)```", page, re.DOTALL)[1], globals() | names)
    assert all(layer.mlp.gate.weight.grad.any() for layer in model.model.layers)
