"""Each part of the compiled step: the loss, the layers, attention's masks and the plan of checkpoints."""

import copy
import pickle
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from support import relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.compile_fx import compile_fx

import moe_gg
from moe_gg.integrations.step import attention, loss, memory, padding, shortcuts
from moe_gg.integrations.step.graphs import Graphs
from moe_gg.integrations.step.logits import Head
from moe_gg.integrations.step.snapshot import Tables

tiny_models = pytest.importorskip("tiny_models")
adapted = pytest.importorskip("adapted")
from batches import assert_same, assert_same_load, batch, pair, results  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
UNTRACED = {"disable": True}


def with_lora(model):
    return adapted.with_lora(model, target_modules=["q_proj"])


@pytest.fixture
def no_logits(monkeypatch):
    """Computing whole logits is an error, and the loss takes several chunks."""
    monkeypatch.setattr(Head, "logits", lambda _: pytest.fail("the logits were computed"))
    monkeypatch.setattr(loss, "CHUNK", 128 * tiny_models.VOCAB)


# The loss

HEADS = {
    "tied": ("qwen3_moe", {"tie_word_embeddings": True}),
    "scaled": ("granitemoe", {"logits_scaling": 6.0}),
    "capped": ("gemma4_text", {"final_logit_softcapping": 1.5}),
    "biased": ("ernie4_5_moe", {"use_bias": True}),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_the_loss_needs_no_logits(head, frozen, device, no_logits):
    eager, ours, _ = pair(HEADS[head][0], device, sizes=HEADS[head][1], **UNTRACED)
    given, found = batch("rows", device) | {"num_items_in_batch": torch.tensor(77)}, []
    given["labels"] = given["labels"].where(given["labels"] > 20, -100)
    for model in ours, eager:
        model.lm_head.requires_grad_(not frozen)
        (value := model(**given).loss).mul(0.3).backward()
        found.append(
            [value, *(p.grad for p in model.lm_head.parameters() if not frozen), model.model.norm.weight.grad]
        )
    assert max(map(relative_error, *found)) < 1e-4


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_the_routers_auxiliary_loss_and_hidden_states(layout, device):
    eager, ours, _ = pair("mixtral", device, sizes={"router_aux_loss_coef": 1.0}, **UNTRACED)
    given = batch(layout, device)
    assert_same(ours, eager, given, output_router_logits=True)
    real = given.get("attention_mask", torch.ones_like(given["input_ids"])).bool()
    got, want = (model(**given, output_hidden_states=True).hidden_states for model in (ours, eager))
    assert max(relative_error(a[real], b[real]) for a, b in zip(got, want, strict=True)) < 1e-4


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.logits = logits.detach()
        return logits.square().mean()

    @staticmethod
    def backward(ctx, d):
        return d * 2 * ctx.logits / ctx.logits.numel()


@pytest.mark.parametrize("extra", [lambda t: t.float().logsumexp(-1).square().mean(), Squared.apply])
def test_logits_that_are_read_have_their_gradient(extra, device):
    found = []
    for model in pair("granitemoe", device, sizes={"logits_scaling": 2.0}, **UNTRACED)[:2]:
        out = model(**batch("rows", device))
        (out.loss + 10 * extra(out.logits)).backward()
        found.append([model.lm_head.weight.grad, model.model.norm.weight.grad])
    assert max(map(relative_error, *found)) < 1e-4


def test_calls_that_skip_torch_function_get_the_logits_too(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    for read in torch.vmap(torch.sin), partial(torch.as_tensor, dtype=torch.float64):
        found = []
        for model in ours, eager:
            values = read(model(**batch("rows", device)).logits)
            found.append([values, *torch.autograd.grad(values.square().sum(), model.model.norm.weight)])
        assert max(map(relative_error, *found)) < 1e-4


def test_logits_read_after_a_step_are_those_from_before_it(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    out = ours(**batch("rows", device))
    out.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=10.0, fused=True).step()
    assert (
        relative_error(pickle.loads(pickle.dumps(out.logits)), eager(**batch("rows", device)).logits) < 1e-4
    )


def test_a_label_on_padding_counts_as_in_the_model_itself(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    for layout in "left", "right":
        given = batch(layout, device)
        assert_same(ours, eager, given | {"labels": given["input_ids"]})


def test_another_loss_function_is_kept(device):
    eager, ours, report = pair(device=device, **UNTRACED)
    for model in eager, ours:
        model.loss_function = lambda logits, *_, **__: logits.square().mean()
    assert_same(ours, eager, batch("rows", device))
    assert report.loss == "as stock: the loss is not transformers' causal one"


def test_the_report_says_that_fp16_has_whole_logits(device):
    ours, report = pair(device=device, **UNTRACED)[1:]
    with torch.autocast(device, torch.float16):
        assert type(ours(**batch("right", device)).logits) is torch.Tensor and "fp16" in report.loss
    assert ours(**batch("right", device)) and report.loss.startswith("in chunks")


# Layers and shapes


def test_padding_costs_nothing(device):
    ours, seen = pair(device=device, **UNTRACED)[1], []
    ours.model.norm.forward = lambda x: seen.append(x.shape[:2]) or x
    real = torch.arange(500) < torch.tensor([[500], [60], [30]])
    ours(batch("rows", device, length=500)["input_ids"], attention_mask=real.to(device))
    assert seen == [(1, 640)]


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2_moe"])
def test_padding_and_filler_are_no_part_of_the_experts_load(family, device):
    eager, ours, _ = pair(family, device, **UNTRACED)
    for layout in "left", "right", "packed":
        assert_same(ours, eager, batch(layout, device))
    assert_same_load(ours, eager)


def test_few_sizes_occur():
    sizes = {padding.rounded_up(tokens) for tokens in range(4097, 8193)}
    assert len(sizes) == 16 and all(0 <= padding.rounded_up(n) - n < max(128, n / 16) for n in range(1, 9000))


def captures(lengths):
    """The lengths that each step captures."""
    graphs = Graphs()
    for length in lengths:
        due = graphs.due("kind", length)
        graphs.by_key |= dict.fromkeys(("kind", n) for n in due)
        yield due


def test_one_graph_serves_rows_of_about_one_length():
    assert [*captures([3968, 4096, 3840, 3584, 4096])] == [set(), set(), {4096}, set(), set()]
    assert [*captures([4096] * 3 + [1024] * 4)][3:] == [set(), set(), {1024}, set()]


def test_rows_that_vary_get_all_their_graphs_at_once():
    later = [padding.rounded_up(n) for n in range(2200, 8000, 50)]
    _, _, lengths, *others = captures([3072, 5120, 4096, *later])
    assert len(lengths) <= 11 and not any(others)
    assert all(any(row <= n <= 1.25 * row for n in lengths) for row in later)


@pytest.mark.slow
def test_inductor_partitions_a_checkpoint_around_packed_experts(device):
    """Inductor's passes and partitioner run, but it generates no code."""

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=lambda part, *_, **__: make_boxed_func(part.forward))

    def adapt(model):
        moe_gg.swap(model, backend="triton", experts="nvfp4")
        return with_lora(model)

    eager, ours, report = pair(
        "qwen3_moe", device, adapt, {"num_hidden_layers": 1}, backend=backend, checkpointing=1
    )
    assert_same(ours, eager, batch("right", device, length=8), 2e-3)
    assert "stock" not in report.layers


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_compile_once_and_new_lengths_once_more(checkpointing, device):
    counter = CompileCounterWithBackend("aot_eager")
    eager, ours, report = pair(
        "qwen3_moe", device, with_lora, {"num_hidden_layers": 3}, backend=counter, checkpointing=checkpointing
    )
    assert_same(ours, eager, batch("right", device), output_router_logits=True)
    assert counter.frame_count == 2  # the layer and the loss
    for length in 150, 300, 90, 420:
        assert_same(ours, eager, batch("right", device, length=length), output_router_logits=True)
    assert counter.frame_count <= 5 and "stock" not in report.layers


@pytest.mark.gpu  # Inductor's C++ takes a CPU 90 s
def test_inductor_under_autocast_on_packed_experts(device):
    def adapt(model):
        moe_gg.swap(model.bfloat16(), experts="nvfp4")
        return with_lora(model)

    sizes = {"num_experts_per_tok": tiny_models.EXPERTS, "num_hidden_layers": 1}  # no near tie can flip
    eager, ours, report = pair("qwen3_moe", device, adapt, sizes, backend="inductor")
    with torch.autocast(device, torch.bfloat16):
        assert_same(ours, eager, batch("packed", device), 0.06)
    assert "stock" not in report.layers


def test_a_layer_that_does_not_compile_runs_as_stock_and_the_report_says_why(device):
    eager, ours, report = pair(device=device, checkpointing=1)
    norm = ours.model.layers[0].input_layernorm
    norm.forward = lambda x, stock=norm.forward: torch._dynamo.graph_break() or stock(x)
    with pytest.warns(UserWarning, match="runs as stock"):
        assert_same(ours, eager, batch("packed", device))
    assert "Qwen3MoeDecoderLayer runs as stock, since it does not compile" in str(report)


def test_names_keys_copies_and_generate_are_unchanged(device):
    eager, ours, _ = pair(device=device, adapt=with_lora, **UNTRACED)
    assert ours.state_dict().keys() == eager.state_dict().keys() and repr(ours) == repr(eager)
    for each in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_same(each, eager, batch("left", device))
    given = {name: t for name, t in batch("left", device).items() if name != "labels"}
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}
    assert torch.equal(*(model.eval().generate(**given, **options) for model in (ours, eager)))


def test_modes_and_counts_follow_changes_between_steps(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    changes = (
        lambda model: None,
        lambda model: model.model.layers[1].mlp.eval(),
        lambda model: model.lm_head.requires_grad_(False),
        lambda model: model.model.norm.requires_grad_(False),
        lambda model: model.resize_token_embeddings(tiny_models.VOCAB + 8, mean_resizing=False),
    )
    for change in changes:
        ours(**batch("rows", device))
        ours.num_parameters(), ours.num_parameters(True)
        change(ours), change(eager)
        assert all(ours.num_parameters(only) == eager.num_parameters(only) for only in (False, True))
        assert all(each.training for each in ours.train().modules())
    assert not any(each.training for each in ours.eval().modules())


def test_parameters_follow_changes_between_steps(device):
    ours = pair(device=device, adapt=with_lora, **UNTRACED)[1]
    layers, new = ours.model.model.layers, lambda: torch.nn.Parameter(torch.ones(3))
    ours(**batch("rows", device))
    changes = (
        lambda: None,
        lambda: setattr(layers[0].input_layernorm, "weight", new()),
        lambda: setattr(layers[1].input_layernorm, "weight", layers[0].input_layernorm.weight),
        lambda: layers[0].mlp.register_parameter("added", new()),
        lambda: layers[0].self_attn.k_proj.add_module("added", torch.nn.Linear(2, 2)),
        lambda: ours.add_adapter("second", adapted.config(target_modules=["v_proj"])),
        lambda: layers.pop(0),
    )
    for change in changes:
        change()
        for model in ours, ours.get_base_model():
            assert [*map(id, model.parameters())] == [id(p) for _, p in model.named_parameters()]


def test_peft_may_come_afterwards_and_unswap_undoes_it(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    eager, ours = with_lora(eager), with_lora(ours)
    assert_same(ours, eager, batch("packed", device))
    moe_gg.unswap(ours)
    assert b"moe_gg" not in pickle.dumps(ours)


def test_a_tensor_that_is_replaced_by_an_equal_one_is_a_change():
    table = {"scale": torch.ones(1)}
    tables = Tables([table], [])
    assert tables.hold()
    table["scale"] = torch.ones(1)
    assert not tables.hold()


def test_a_replayed_routing(device):
    eager, ours, _ = pair(device=device, checkpointing=True, **UNTRACED)
    given, ids = batch("right", device), torch.rand(3, 40, 2, 8, device=device).argsort()[..., :2]
    with moe_gg.replay_routing(ours, ids), moe_gg.replay_routing(eager, ids):
        assert_same(ours, eager, given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpointing": 3}, "0 to 2 layers"),
        ({"cuda_graphs": "yes"}, "cuda_graphs must be"),
        ({"mode": "reduce-overhead"}, "graphs of its own"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pair(**options)
    with pytest.raises(ValueError, match="moe_gg.swap"):
        moe_gg.compile(tiny_models.build("qwen3_moe"))


# Shortcuts


def test_the_fused_top_k_breaks_ties_by_id_and_never_repeats_one(device):
    scores = torch.randint(-3, 3, (50, 32), device=device).float()
    scores[0], scores[1, 2:] = -torch.inf, -torch.inf
    with shortcuts._FusedTopK():
        got = scores.topk(6)
    want = scores.sort(descending=True, stable=True)
    assert torch.equal(got.indices, want.indices[:, :6]) and torch.equal(got.values, want.values[:, :6])


@pytest.mark.parametrize(
    ("lora", "taken"), [({}, True), ({"use_dora": True}, False), ({"lora_dropout": 0.1}, False)], ids=str
)
def test_only_a_plain_lora_takes_the_shortcut(lora, taken, device):
    model = tiny_models.build("qwen3_moe", attention_bias=True).to(device)
    adapted.with_lora(model, target_modules=["q_proj"], target_parameters=None, **lora)
    layer = model.model.layers[0]
    linear = layer.self_attn.q_proj
    assert (linear in shortcuts.find(layer)) == taken
    if taken:
        x, found = torch.randn(2, 5, linear.in_features, device=device, requires_grad=True), []
        leaves = x, linear.lora_A["default"].weight, linear.lora_B["default"].weight
        torch.nn.init.normal_(linear.base_layer.bias)
        for forward in shortcuts.find(layer)[linear], linear:
            found.append([y := forward(x), *torch.autograd.grad(y.sin().sum(), leaves)])
        assert max(map(relative_error, *found)) < 1e-5
        linear.lora_A["default"].register_forward_hook(lambda *_: None)
        assert linear not in shortcuts.find(layer)


# Attention


@pytest.mark.parametrize("window", [None, 1, 128, 200])
def test_the_tiles_of_a_mask_are_those_of_the_dense_one(window):
    real = torch.arange(400) >= torch.tensor([[0], [129], [397], [16]])
    first = padding.row_of(real, padding.real_starts(real)).filled(1152, torch.device("cpu")).first
    first = attention.mask_for(first, False, q_length=len(first), device="cpu", local_size=window).first
    places, blocks = torch.arange(len(first)), attention._block_mask(first)
    tiles = ((places <= places[:, None]) & (places >= first[:, None])).view(-1, 128, len(first) // 128, 128)

    def listed(counts, indices):
        return [sorted(row[:count].tolist()) for count, row in zip(counts[0, 0], indices[0, 0], strict=True)]

    whole, any_at_all = tiles.all(3).all(1), tiles.any(3).any(1)
    assert listed(blocks.full_kv_num_blocks, blocks.full_kv_indices) == [
        row.nonzero()[:, 0].tolist() for row in whole
    ]
    assert listed(blocks.kv_num_blocks, blocks.kv_indices) == [
        row.nonzero()[:, 0].tolist() for row in any_at_all & ~whole
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("sinks", [False, True])
def test_flex_attention_equals_its_fallback(sinks):
    real = torch.arange(400) >= torch.tensor([[0], [129], [397], [16]])
    first = padding.row_of(real, padding.real_starts(real)).filled(1152, torch.device("cuda")).first
    mask = attention.mask_for(first, sinks, q_length=len(first), device="cuda", local_size=200)
    leaves = [torch.randn(1, heads, len(first), 64, device="cuda") for heads in (4, 2, 2)] + [
        torch.randn(4, device="cuda")
    ]

    def run(mask, dtype):
        q, k, v, s = (t.to(dtype).requires_grad_() for t in leaves)
        out = attention.attend(None, q, k, v, mask, s_aux=s if sinks else None)[0]
        return out, *torch.autograd.grad(out.float().sin().sum(), (q, k, v, s)[: 3 + sinks])

    assert (
        max(map(relative_error, run(mask, torch.bfloat16), run(mask._replace(blocks=None), torch.float32)))
        < 0.03
    )


# Checkpoints


def test_only_as_many_layers_are_checkpointed_as_memory_needs(monkeypatch):
    eager, ours, report = pair(sizes={"num_hidden_layers": 6}, **UNTRACED)
    used, tokens, limit = [0], 3 * 128, [0]  # a layer keeps 1 MB a token, and a checkpoint nothing

    def keep(*_):
        used[0] += 10**6 * tokens * (not torch._C._autograd._top_saved_tensors_default_hooks(True))

    for layer in ours.model.layers:
        layer.mlp.register_forward_hook(keep)
    besides = 4 * loss.CHUNK
    monkeypatch.setattr(memory, "allocated_bytes", lambda _: used[0])
    monkeypatch.setattr(memory, "free_bytes", lambda _: besides + limit[0] * 10**6 * tokens - used[0])
    # Three layers' worth is working room. In the first step, the first layer is measured.
    for limit[0], checkpointed in (6, 3), (6, 3), (9, 0), (8, 1), (1, 5):
        used[0] = 0
        assert_same(ours, eager, batch("rows"))
        assert report.checkpointing == f"{checkpointed} of 6 layers in the last step, as memory needs"


@pytest.mark.parametrize(
    ("room", "want"), [(90, "000000"), (80, "111000"), (62, "211110"), (45, "222220"), (35, "322220")]
)
def test_a_plan_recomputes_no_more_than_it_must(room, want):
    costs, used, found = {("kind", level): (10, 6, 1, 0)[level] for level in memory.Recompute}, 0, ""
    plan = memory.Plan(
        costs, ["kind"] * 6, 1, [*memory.Recompute], lambda *needed: used + sum(needed) <= room
    )
    for index in range(6):
        level = plan.level(index)
        used, found = used + costs["kind", level], f"{found}{level:d}"
    assert found == want


@pytest.mark.slow
@pytest.mark.parametrize("level", [memory.Recompute.POINTWISE, memory.Recompute.GEMMS])
def test_each_level_of_recomputation_with_the_shortcuts(level, device, monkeypatch):
    monkeypatch.setattr(memory.Plan, "level", lambda *_: level)
    sizes = {"num_hidden_layers": 1, "num_experts": 16}
    eager, ours, report = pair("qwen3_moe", device, with_lora, sizes, backend="aot_eager")
    assert_same(ours, eager, batch("rows", device))
    assert report.checkpointing.startswith("1 of 1") and "stock" not in report.layers
    assert len(ours.moe_gg_step.survey.layers[0].shortcuts) == 2


@pytest.mark.parametrize("kind", [{"use_reentrant": False}, {"use_reentrant": True}, "own"], ids=str)
def test_the_users_checkpoints_are_honoured(kind, device):
    eager, ours, report = pair(device=device, adapt=with_lora, checkpointing=False, **UNTRACED)
    ours.gradient_checkpointing_enable(None if kind == "own" else kind)
    calls = []

    def own(function, *args):
        calls.append(1)
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)

    for layer in ours.model.model.layers if kind == "own" else ():
        layer._gradient_checkpointing_func = own
    assert_same(ours, eager, batch("packed", device))
    assert report.checkpointing.startswith("2 of 2") and len(calls) == 2 * (kind == "own")
    assert results(ours, batch("rows", device))["loss"].isfinite()


def test_a_label_outside_the_vocabulary_is_named():
    given = batch("rows")
    with pytest.raises(ValueError, match="labels hold 5000"):
        pair(**UNTRACED)[1](**given | {"labels": torch.full_like(given["labels"], 5000)})
