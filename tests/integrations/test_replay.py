"""`record_routing` and `replay_routing`, on moe_gg's own layers and on transformers' models."""

import contextlib
import copy
import gc
import pickle
import re
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from support import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_gg
from moe_gg import MoE, RoutingConfig, record_routing, replay_routing
from moe_gg.integrations.replay.steering import is_steered

tiny_models = pytest.importorskip("tiny_models")

REFUSED = {
    "phimoe": r"model\.layers\.0\.mlp \(PhimoeSparseMoeBlock\).*does not choose with topk",
    "jetmoe": r"model\.layers\.0\.self_attention\.experts \(JetMoeMoA\).*outside its forward",
}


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
    from moe_gg.integrations.swap import state as running

    calls, fused, product = [], running.moe_experts, running.grouped_gemm

    def moe_experts(x, ids, weights, *args, **options):
        slots = ids.where(weights != 0, 8).clamp(max=8)  # 8 stands for LongCat-Flash's identity experts
        calls.append(slots.reshape(-1, tiny_models.TOP_K).sort().values)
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
    layers = expert_ids.clamp(max=8).flatten(0, 1).sort().values.unbind(1)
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


def compiles():
    gc.collect()  # the graphs of backward passes that earlier tests have seen fail
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda t: t + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    return bool(graphs)


class Wrapper(nn.Module):
    """Runs a function of its stack, between operations that save tensors of their own."""

    def __init__(self, wrap):
        super().__init__()
        self.stack, self.wrap = Stack(), wrap

    def forward(self, x, **options):
        return {"out": [self.wrap(lambda t: self.stack(t.sin(), **options).sin())(x)]}


def checkpointed(*reentrant):
    """A checkpoint for each value, the outermost first."""

    def wrap(function):
        for each in reversed(reentrant):
            function = partial(checkpoint, lambda t, inner=function: inner(t).tanh(), use_reentrant=each)
        return function

    return wrap


def offloaded(wrap):
    def run(function, x):
        with torch.autograd.graph.save_on_cpu():
            return wrap(function)(x)

    return lambda function: partial(run, function)


def gradients(model):
    found = [p.grad for p in model.parameters()]
    model.zero_grad()
    return found


KINDS = {"reentrant": [True], "non_reentrant": [False]}
NESTS = {f"{a}_{b}": KINDS[a] + KINDS[b] for a in KINDS for b in KINDS}


@pytest.mark.slow_except(*KINDS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("place", ["within", "around", "offloaded", "offloaded_outside"])
@pytest.mark.parametrize("kind", KINDS | NESTS)
def test_a_recomputation_routes_as_its_own_forward_did(kind, place, late, device):
    """One backward pass takes a free pass and two replays of the same batch, and is then repeated."""
    reentrant = (KINDS | NESTS)[kind]
    wrap = checkpointed(*reentrant)
    model = Wrapper(offloaded(wrap) if place == "offloaded" else wrap).to(device)
    x = torch.randn(2, 9, 16, device=device, requires_grad=True)
    first, second = torch.rand(2, 2, 9, 2, 8, device=device).argsort()[..., :2]
    outside = torch.autograd.graph.save_on_cpu if place == "offloaded_outside" else contextlib.nullcontext

    def loss(**options):
        return model(x, **options)["out"][0].square().sum()

    (loss() + 2 * loss(expert_ids=first) + 3 * loss(expert_ids=second)).backward()
    want, steered = gradients(model), model.stack if place == "around" else model
    with contextlib.ExitStack() as scope:
        if place == "around" and kind in NESTS:
            scope.enter_context(pytest.raises(RuntimeError, match="the module that contains the checkpoints"))
        total = loss()
        with outside(), replay_routing(steered, first):
            total = total + 2 * loss()
        with outside(), contextlib.ExitStack() as replay:
            replay.enter_context(replay_routing(steered, second))
            total = total + 3 * loss()
            if late:
                replay.close()
            for retain in True, False:
                total.backward(retain_graph=retain)
                assert worst(gradients(model), want) < 1e-5
        assert not is_steered(model)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_late_offloaded_checkpoint_around_the_model_is_right_or_refused(reentrant):
    model, x = Stack(), torch.randn(2, 9, 16, requires_grad=True)
    ids, offloading = torch.rand(2, 9, 2, 8).argsort()[..., :2], torch.autograd.graph.save_on_cpu
    model(x, ids).tanh().sum().backward()
    want = gradients(model)
    with offloading(), replay_routing(model, ids):
        loss = checkpointed(reentrant)(model)(x).sum()
    loss.backward()
    assert worst(gradients(model), want) < 1e-5
    with pytest.raises(RuntimeError, match="the module that contains the checkpoints"):
        with replay_routing(model, ids), offloading():
            loss = checkpointed(reentrant)(model)(x).sum()
        loss.backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_replays_of_two_models_share_a_checkpoint(reentrant):
    models, x = nn.ModuleList([Stack(), Stack()]), torch.randn(2, 9, 16, requires_grad=True)
    ids = torch.rand(2, 2, 9, 2, 8).argsort()[..., :2]
    models[1](models[0](x, ids[0]), ids[1]).tanh().sum().backward()
    want = gradients(models)
    with replay_routing(models[0], ids[0]), replay_routing(models[1], ids[1]):
        loss = checkpointed(reentrant)(nn.Sequential(*models))(x).sum()
    loss.backward()
    assert worst(gradients(models), want) < 1e-5


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", [None, True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_may_be_inside_the_checkpoint(reentrant, inner):
    model, x = Stack(), torch.randn(2, 9, 16, requires_grad=True)
    ids = torch.rand(2, 9, 2, 8).argsort()[..., :2]
    want, model.reentrant = results(model, x, ids)[1:], inner

    def replayed(x):
        with replay_routing(model, ids):
            return model(x)

    model.zero_grad()
    checkpoint(replayed, x, use_reentrant=reentrant).square().mean().backward()
    assert worst(gradients(model), want) < 1e-5


@pytest.mark.parametrize("reentrant", [True, False])
def test_nothing_outlives_a_replay_but_its_graph(reentrant):
    model, x = Stack(reentrant=reentrant), torch.randn(2, 9, 16, requires_grad=True)
    ids, free = recorded(model, x)
    size = len(pickle.dumps(model))
    with replay_routing(model, (ids + 1) % 8):
        loss, unused = model(x).sum(), model(x)
        assert is_steered(model) and is_steered(model.layers[1]) and not is_steered(Stack())
    assert not is_steered(model) and compiles() and len(pickle.dumps(model)) == size
    assert same_bits(results(model, x), free)
    loss.backward()
    assert same_bits(results(model, x), free)
    del unused
    assert not is_steered(model) and compiles() and len(pickle.dumps(model)) == size


def test_a_saved_tensor_that_is_overwritten_is_still_an_error():
    model, x = Stack(), torch.randn(2, 9, 16)
    with replay_routing(model, recorded(model, x)[0]):
        out = model(x).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_threads_that_overlap_leave_the_compiler_on():
    sampler, learner, recording, replaying = Stack(), Stack(), threading.Event(), threading.Event()

    def sample():
        with record_routing(sampler):
            recording.set()
            replaying.wait(30)

    thread = threading.Thread(target=sample)
    thread.start()
    recording.wait(30)
    with record_routing(learner):
        replaying.set()
        thread.join()
        assert not compiles()
    assert compiles()


@pytest.mark.parametrize(("dtype", "filler"), [(torch.int16, 0), (torch.uint8, 255), (torch.uint16, 65535)])
def test_a_row_of_repeated_ids_routes_freely(dtype, filler):
    model, x = Stack(), torch.randn(2, 9, 16)
    ids = torch.rand(2, 9, 2, 8).argsort()[..., :2]
    with replay_routing(model, ids.index_fill(1, torch.tensor(8), -1)):
        want = results(model, x)
    with replay_routing(model, ids.index_fill(1, torch.tensor(8), filler).to(dtype)):
        assert same_bits(results(model, x), want)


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
        with torch.no_grad():
            model(**inputs)
        late = model(**inputs).logits.square().mean()
    model.zero_grad()
    (late + model(**inputs).logits.square().mean()).backward()
    got = [p.grad for p in model.parameters() if p.grad is not None]
    assert worst(got, [a + b for a, b in zip(want[1:], free[1:], strict=True)]) < 1e-5
    assert not is_steered(model)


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
        (ids + torch.tensor([[0], [8]]), r"holds 1\d for \S*layers.1\S*, which has 8 experts"),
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
    with pytest.raises(ValueError, match="guidance_scale"), record_routing(model):
        model.generate(tokens(1, 4), guidance_scale=1.5, max_new_tokens=3, min_new_tokens=3)
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], (out[2] + 1) % 8))
    with pytest.raises(ValueError, match="layers.1.mlp .*other ids than those"), record_routing(model):
        model(tokens(1, 4))
    with pytest.raises(ValueError, match="Linear has no moe_gg.MoE"), record_routing(nn.Linear(2, 2)):
        pass


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_foreign_router_that_is_checkpointed_alone_is_refused(reentrant):
    model, inputs = swapped("mixtral"), tokens(2, 5)
    ids, gate = recorded(model, inputs)[0], model.model.layers[0].mlp.gate
    gate.forward = partial(checkpoint, gate.forward, use_reentrant=reentrant)
    with pytest.raises((ValueError, RuntimeError), match="checkpoint"), replay_routing(model, (ids + 1) % 8):
        results(model, inputs)


def test_the_documented_example_trains_the_routers():
    page = (Path(__file__).parents[2] / "docs/routing.md").read_text(encoding="utf-8")
    model, prompts = swapped("mixtral"), tokens(2, 4)
    names = {"model": model, "prompts": prompts, "prompt_mask": torch.ones_like(prompts)}
    exec(re.search(r"```python\n(with moe_gg.record_routing.*?)```", page, re.DOTALL)[1], globals() | names)
    assert all(layer.mlp.gate.weight.grad.any() for layer in model.model.layers)


def test_the_documented_conversion_of_a_samplers_ids_drops_dense_layers():
    page = (Path(__file__).parents[2] / "docs/routing.md").read_text(encoding="utf-8")
    model, sequence = swapped("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=1), tokens(1, 6)
    with record_routing(model) as routing:
        model(sequence[:, :-1])
    sampled = nn.functional.pad(routing.expert_ids[0], (0, 0, 1, 0)).to(torch.uint8).numpy()
    names = {"torch": torch, "routing": routing, "sampled_ids": sampled}
    exec(re.search(r"```python\n(moe_layers = .*?)```", page, re.DOTALL)[1], names)
    assert (
        torch.equal(names["expert_ids"][:, :-1], routing.expert_ids)
        and (names["expert_ids"][:, -1] == -1).all()
    )
