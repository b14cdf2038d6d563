"""A swap keeps what a customised module computes, or refuses; and it is never undone in silence."""

import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import relative_error
from torch import nn

import moe_gg
from moe_gg import reference

tiny_models = pytest.importorskip("tiny_models")
transformers = pytest.importorskip("transformers")

import moe_gg.integrations.transformers  # noqa: E402

IDS = torch.arange(3, 27).view(2, 12)


def build(family="qwen3_moe", **config):
    depth = {"dbrx": "n_layers", "longcat_flash": "num_layers"}.get(family, "num_hidden_layers")
    return tiny_models.build(family, **{depth: 1}, **config)


def find(model, suffix):
    return next(module for module in model.modules() if type(module).__name__.endswith(suffix))


def step(model):
    torch.manual_seed(1)
    out = model(IDS, labels=IDS, use_cache=False)
    return out.logits, *torch.autograd.grad(out.loss, [*find(model, "Experts").parameters()])


def worst(got, want):
    return max(relative_error(a, b) for a, b in zip(got, want, strict=True))


# Activations


class StraightThrough(nn.Module):
    def forward(self, gate):
        return gate.relu().detach() + (F.silu(gate) - F.silu(gate).detach())


class HalvedInTraining(nn.Module):
    def forward(self, gate):
        return F.silu(gate) / (2 if self.training else 1)


class CountsCalls(nn.Module):
    calls = 0

    def forward(self, gate):
        self.calls += 1
        return F.silu(gate)


def gate_of(kind):
    return lambda experts: setattr(experts, "act_fn", kind())


GATES = {
    "another": gate_of(nn.GELU),
    "gradient": gate_of(StraightThrough),
    "training": gate_of(HalvedInTraining),
    "hook": lambda experts: experts.act_fn.register_forward_hook(lambda module, args, out: 2 * out),
    "backward_hook": lambda experts: experts.act_fn.register_full_backward_hook(lambda m, g, _: (2 * g[0],)),
    "forward": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
}


@pytest.mark.parametrize("swap_first", [False, True])
@pytest.mark.parametrize("change", GATES.values(), ids=GATES)
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "longcat_flash"])
def test_a_customised_gate_is_kept(family, change, swap_first):
    stock, swapped = build(family), build(family).eval()
    before = step(stock)
    steps = [lambda: moe_gg.swap(swapped), lambda: change(find(swapped, "Experts"))]
    for each in steps[:: 1 if swap_first else -1]:
        each()
    change(find(stock, "Experts"))
    assert worst(step(swapped.train()), step(stock)) < 1e-4 < worst(step(stock), before)


def test_dropout_in_the_gate_is_kept_and_probing_it_draws_nothing():
    model = build()
    find(model, "Experts").act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(0.5))
    before = torch.get_rng_state()
    assert moe_gg.swap(model.eval()).layers[0].path == "unfused (unknown activation)"
    assert torch.equal(torch.get_rng_state(), before) and not any(m.training for m in model.modules())
    assert relative_error(model.train()(IDS).logits, model(IDS).logits) > 0.01


def test_a_gate_that_counts_its_calls_runs_and_counts_no_probe():
    model = build()
    find(model, "Experts").act_fn = gate = CountsCalls()
    assert moe_gg.swap(model).layers[0].path == "unfused (the activation has code of its own)"
    model(IDS), model(IDS)
    assert gate.calls == 2


@pytest.mark.slow_except("eager", "checkpointed")
@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled"])
def test_a_clamp_changed_between_steps_is_followed(mode):
    stock, swapped = build("gpt_oss"), build("gpt_oss")
    moe_gg.swap(swapped)
    # Beside the `kernels` package, the model's own attention does not trace under a checkpoint.
    if mode == "checkpointed" or (mode == "compiled" and not transformers.utils.is_kernels_available()):
        swapped.gradient_checkpointing_enable()
    if mode == "compiled":
        torch.compiler.reset()
        swapped.compile(fullgraph=True, backend="aot_eager")
    for limit in 7.0, 0.5:
        find(stock, "Experts").limit = find(swapped, "Experts").limit = limit
        assert worst(step(swapped), step(stock)) < 1e-4
    assert moe_gg.swap(swapped).layers[0].activation.limit == 0.5


def test_a_gate_that_reads_the_config_follows_it():
    def gate(experts, h):
        return moe_gg.Activation(limit=experts.config.swiglu_limit)(h)

    stock, swapped = build("gpt_oss"), build("gpt_oss")
    for model in stock, swapped:
        model.config.swiglu_limit = 7.0
        find(model, "Experts")._apply_gate = types.MethodType(gate, find(model, "Experts"))
    assert not moe_gg.swap(swapped).layers[0].fused
    stock.config.swiglu_limit = swapped.config.swiglu_limit = 0.5
    assert worst(step(swapped), step(stock)) < 1e-4


@pytest.mark.parametrize("where", ["attribute", "closure", "rebound"])
def test_a_gate_that_reads_a_table_follows_it(where):
    table = {"limits": 7.0}

    def gate(experts, h):
        limits = experts.table if where == "attribute" else table
        return moe_gg.Activation(limit=min(limits.values()))(h)

    stock, swapped = build("gpt_oss"), build("gpt_oss")
    for experts in find(stock, "Experts"), find(swapped, "Experts"):
        experts.table, experts._apply_gate = dict(table), types.MethodType(gate, experts)
    assert not moe_gg.swap(swapped).layers[0].fused
    step(swapped), step(stock)
    if where == "attribute":
        find(stock, "Experts").table["limits"] = find(swapped, "Experts").table["limits"] = 0.5
    elif where == "closure":
        table["another"] = 0.5
    else:
        table = {"limits": 0.5}
    assert worst(step(swapped), step(stock)) < 1e-4


def test_a_gate_patched_on_its_class_is_followed(monkeypatch):
    stock, swapped = build(), build()
    moe_gg.swap(swapped)
    monkeypatch.setattr(type(find(stock, "Experts").act_fn), "forward", lambda self, gate: gate.tanh())
    assert worst(step(swapped), step(stock)) < 1e-4


def test_plain_experts_that_have_changed_must_be_swapped_again():
    experts = tiny_models.Loop(None)
    inputs = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    moe_gg.swap(experts)
    experts.gate = moe_gg.Activation("gelu")
    with pytest.raises(RuntimeError, match="changed since the swap"):
        experts(*inputs)
    moe_gg.swap(experts)
    assert relative_error(experts(*inputs), tiny_models.Loop.forward(experts, *inputs)) < 1e-5
    experts.gate = lambda h: h[:, :12].tanh()
    with pytest.raises(RuntimeError, match="changed since the swap"):
        experts(*inputs)


# Forwards that a swap would replace


class DetachesTheRouter(tiny_models.Loop):
    def forward(self, x, ids, weights):
        return super().forward(x, ids, weights.detach())


class HalvedInEvaluation(tiny_models.Loop):
    def forward(self, x, ids, weights):
        return super().forward(x, ids, weights) / (1 if self.training else 2)


@pytest.mark.parametrize("kind", [DetachesTheRouter, HalvedInEvaluation])
def test_experts_that_differ_in_one_pass_or_one_mode_are_refused(kind):
    with pytest.raises(ValueError, match="nothing to swap"):
        moe_gg.swap(kind(None))
    decorate = transformers.integrations.moe.use_experts_implementation
    interfaced = decorate(type("Interfaced", (kind,), {}))
    with pytest.raises(ValueError, match="computes something other"):
        moe_gg.swap(interfaced(types.SimpleNamespace(_experts_implementation="eager")))


def doubled(forward):
    return functools.wraps(forward)(lambda *args: 2 * forward(*args))


def subclass(module, forward):
    module.__class__ = type(f"My{type(module).__name__}", (type(module),), {"forward": forward})


def test_a_subclass_around_the_interface_is_kept():
    model = build()
    subclass(find(model, "Experts"), doubled(type(find(model, "Experts")).forward))
    want = step(model)
    assert moe_gg.swap(model).layers[0].fused and worst(step(model), want) < 1e-4


ADAPTED = {"llama4_text": ["TextMoe", "Experts"], "dbrx": ["Experts", "GLU"], "jetmoe": ["ParallelExperts"]}


@pytest.mark.parametrize(("family", "suffix"), [(name, part) for name in ADAPTED for part in ADAPTED[name]])
def test_named_adapters_refuse_a_forward_that_is_not_transformers(family, suffix, monkeypatch):
    model, swapped = build(family), build(family)
    kind = type(find(model, suffix))
    moe_gg.swap(swapped)
    subclass(find(model, suffix), doubled(kind.forward))
    with pytest.raises(ValueError, match=f"My.*{suffix} has a forward from .*test_swap_customised"):
        moe_gg.swap(model)
    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    with pytest.raises(RuntimeError, match=f"{suffix} has a forward from"):
        swapped(IDS)


@pytest.mark.parametrize(("family", "suffix"), [("llama4_text", "Experts"), ("dbrx", "GLU")])
def test_hooks_that_would_see_other_arguments_are_refused(family, suffix):
    model = build(family)
    moe_gg.swap(model)
    find(model, suffix).register_forward_hook(lambda module, args, out: out.clamp(max=0.1))
    with pytest.raises(RuntimeError, match="has hooks"):
        model(IDS)
    with pytest.raises(ValueError, match="has hooks"):
        moe_gg.swap(model)


def test_llama4_follows_its_routers_scores():
    model = build("llama4_text")
    router = find(model, "Router")
    router.top_k = 3
    router.register_forward_hook(lambda module, args, out: (out[0].roll(1, 1), out[1]))
    want = step(model)
    moe_gg.swap(model)
    assert worst(step(model), want) < 1e-4
    router.register_forward_hook(lambda module, args, out: (out[1].sigmoid(), out[1]))
    with pytest.raises(RuntimeError, match="more than top_k"):
        model(IDS)


def test_weights_that_redefine_their_products_are_refused():
    class Intercepting(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs or {})

    model = build()
    find(model, "Experts").gate_up_proj = Intercepting(find(model, "Experts").gate_up_proj.data)
    with pytest.raises(ValueError, match="of type Intercepting"):
        moe_gg.swap(model)


# Experts that are taken away


def own_experts(experts, x, ids, weights):
    return reference.moe_experts(x, ids, weights, experts.gate_up_proj, experts.down_proj)


def own_block(block, x):
    _, weights, ids = block.gate(x.flatten(0, 1))
    return own_experts(block.experts, x.flatten(0, 1), ids, weights).view_as(x)


THEFTS = {
    "experts": lambda block, patch: patch(
        block.experts, "forward", types.MethodType(own_experts, block.experts)
    ),
    "experts_class": lambda block, patch: patch(type(block.experts), "forward", own_experts),
    "block": lambda block, patch: patch(block, "forward", functools.partial(own_block, block)),
    "block_class": lambda block, patch: patch(type(block), "forward", own_block),
    "block_subclass": lambda block, patch: subclass(block, own_block),
    "replaced": lambda block, patch: patch(block, "experts", find(build(), "Experts")),
}


@pytest.mark.parametrize("way", ["swap", "by_name", "copy"])
@pytest.mark.parametrize("take", THEFTS.values(), ids=THEFTS)
def test_taking_the_experts_away_stops_the_model_until_unswap(take, way, monkeypatch):
    model = build()
    want = model(IDS).logits
    model.set_experts_implementation("moe_gg") if way == "by_name" else moe_gg.swap(model, "fp8")
    model = pickle.loads(pickle.dumps(model)) if way == "copy" else model
    model(IDS)
    take(find(model, "MoeBlock"), monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="layers.0.mlp.experts was given to moe_gg but did not run"):
        model(IDS)
    moe_gg.unswap(model)
    assert relative_error(model(IDS).logits, want) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("graph_breaks", [False, True])
def test_a_compiled_model_notices_too(graph_breaks):
    torch.compiler.reset()
    block, x = find(build(), "MoeBlock"), torch.randn(1, 4, tiny_models.HIDDEN)
    moe_gg.swap(block)
    if graph_breaks:
        block.experts.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(lambda x: block(x), backend="eager")
    assert all(relative_error(compiled(x), block(x)) < 1e-5 for _ in range(2))
    block.experts.forward = types.MethodType(lambda self, x, ids, weights: x, block.experts)
    with pytest.raises(Exception, match="did not run on it"):
        compiled(x)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_forward_that_only_wraps_is_let_through(compiled):
    torch.compiler.reset()
    model = tiny_models.build("qwen3_moe")
    moe_gg.swap(model, "fp8")
    want = model(IDS).logits
    for layer in model.model.layers:
        wrapper = functools.partial(lambda inner, *args: inner(*args), layer.mlp.experts.forward)
        layer.mlp.experts.forward = torch.compile(wrapper, backend="eager") if compiled else wrapper
    assert all(relative_error(model(IDS).logits, want) < 1e-5 for _ in range(2))


def test_a_block_may_have_no_work_for_its_experts():
    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = tiny_models.Loop(None)

        def forward(self, x, ids=None):
            return x if ids is None else self.experts(x, ids, torch.ones(ids.shape))

    block, x = Sometimes(), torch.randn(5, 16)
    moe_gg.swap(block)
    assert block(x) is x


def test_unswapping_only_the_experts_silences_their_block():
    model = build()
    want = model(IDS).logits
    moe_gg.swap(model, "fp8")
    moe_gg.unswap(find(model, "Experts"))
    assert torch.equal(model(IDS).logits, want)


def test_a_swapped_model_is_freed_without_the_garbage_collector():
    model = build()
    moe_gg.swap(model)
    gc.collect()
    experts = weakref.ref(find(model, "Experts"))
    del model
    assert experts() is None


# transformers' own switch


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_switching_a_swapped_model_is_refused(family):
    model = build(family)
    moe_gg.swap(model, "fp8")
    want = model(IDS).logits
    assert model.get_experts_implementation() == {"": "moe_gg"}
    model.set_experts_implementation(model.get_experts_implementation())
    with pytest.raises(ValueError, match="moe_gg.unswap"):
        model.set_experts_implementation("eager")
    assert torch.equal(model(IDS).logits, want)
    moe_gg.unswap(model)
    assert model.get_experts_implementation() == {"": "eager"}


def test_switching_by_name_goes_both_ways():
    model = build()
    want = model(IDS).logits
    model.set_experts_implementation("moe_gg")
    assert "moe_gg: recipe=bf16" in repr(model) and relative_error(model(IDS).logits, want) < 1e-5
    model.set_experts_implementation("eager")
    assert "moe_gg" not in repr(model) and torch.equal(model(IDS).logits, want)


@pytest.mark.parametrize("family", ["llama4_text", "dbrx"])
def test_the_name_is_refused_where_it_would_do_nothing(family):
    model = build(family)
    with pytest.raises(ValueError, match="would do nothing.*moe_gg.swap"):
        model.set_experts_implementation("moe_gg")
    assert {*model.get_experts_implementation().values()} == {"eager"}
    with pytest.raises(ValueError, match="would do nothing"):
        transformers.AutoModelForCausalLM.from_config(model.config, experts_implementation="moe_gg")


def test_the_name_may_reach_a_vision_tower_without_experts():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_models.config("qwen3_moe"))
    model = transformers.AutoModel.from_config(config, experts_implementation="moe_gg")
    assert "moe_gg: recipe=bf16" in repr(model)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "dbrx", "jetmoe"])
def test_printing_shows_the_recipe(family):
    model = build(family)
    stock = repr(model)
    moe_gg.swap(model, "mxfp8")
    assert "moe_gg: recipe=mxfp8, backend=auto" in repr(copy.deepcopy(model))
    moe_gg.unswap(model)
    assert repr(model) == stock


# Dtypes


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("narrow", ["x", "gate_up_proj", "down_proj_bias", "gate_up_proj down_proj"])
def test_any_mix_of_dtypes_that_grouped_mm_takes(narrow, fused):
    model = build("gpt_oss")
    model.set_experts_implementation("grouped_mm")
    experts = find(model, "Experts")
    if not fused:
        experts._apply_gate = lambda h: h[:, ::2].float().tanh() * h[:, 1::2]
    for name, parameter in experts.named_parameters():
        parameter.data = parameter.data.bfloat16() if name in narrow.split() else parameter.data
    x = torch.randn(16, 64, dtype=torch.bfloat16 if narrow == "x" else torch.float32, requires_grad=True)
    ids, weights = torch.randint(8, (16, 2)), torch.rand(16, 2)

    def run():
        out = experts(x, ids, weights)
        return out, *torch.autograd.grad(out.square().sum(), [x, *experts.parameters()])

    want = run()
    assert moe_gg.swap(model).layers[0].fused == fused
    got = run()
    assert [t.dtype for t in got] == [t.dtype for t in want] and worst(got, want) < 0.02
