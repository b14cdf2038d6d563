"""peft's LoRA on our experts, against stock peft, which adds the update to the weights."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from support import relative_error
from torch._dynamo.testing import CompileCounterWithBackend

import moe_gg
from moe_gg.integrations.packed import packing, storage

peft = pytest.importorskip("peft")
tiny_models = pytest.importorskip("tiny_models")
from adapted import IDS, STACKS, assert_alike, config, decoded_copy, never_added, results, with_lora  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROOT = Path(__file__).parents[2]
TARGETS = {
    "qwen3_moe": STACKS,
    "gpt_oss": STACKS,
    "llama4_text": STACKS,
    "longcat_flash": STACKS,
    "nemotron_h": ["experts.up_proj", "experts.down_proj"],
    "dbrx": ["mlp.w1", "mlp.v1", "mlp.w2"],
    "jetmoe": ["input_linear.weight", "output_linear.weight"],
    "aria_text": [*STACKS, "experts.fc1.weight", "experts.fc2.weight"],
}
WIDE = dict(hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)  # whole fp8 blocks


def pair(family="qwen3_moe", device="cpu", sizes=None, **options):
    """With the same adapter, added after the swap."""
    stock, ours = (tiny_models.build(family, **sizes or {}).to(device) for _ in range(2))
    moe_gg.swap(ours)
    return [with_lora(model, **{"target_parameters": TARGETS[family]} | options) for model in (stock, ours)]


def packed_pair(family="qwen3_moe", experts="nvfp4", device="cpu", sizes=None, **options):
    ours = tiny_models.build(family, **sizes or {}).to(device)
    stock = copy.deepcopy(ours)
    moe_gg.swap(ours, experts=experts)
    return with_lora(decoded_copy(ours, stock), **options), with_lora(ours, **options)


@pytest.mark.slow_except("qwen3_moe", "gpt_oss-swap_first", "llama4_text-swap_first")
@pytest.mark.parametrize("order", ["swap_first", "peft_first"])
@pytest.mark.parametrize("family", [family for family in TARGETS if family != "dbrx"])
def test_each_kind_of_experts_takes_the_factors(family, order, device):
    stock, ours = pair(family, device)
    if order == "peft_first":
        moe_gg.swap(ours := copy.deepcopy(stock))
    assert_alike(ours, stock)


def test_dbrx_whose_own_forward_cannot_see_through_pefts_wrappers(device):
    stock, ours = pair("dbrx", device)
    want = results(stock.merge_and_unload().requires_grad_())
    with never_added():
        got = results(ours)
    wrappers = {name: m for name, m in ours.model.named_modules() if hasattr(m, "parameter_name")}
    assert len(wrappers) == 6 and relative_error(got["logits"], want["logits"]) < 1e-4
    for name, wrapper in wrappers.items():
        a, b = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
        dw = want[f"{name.replace('.base_layer', '')}.{wrapper.parameter_name}"] * wrapper.scaling["default"]
        assert max(relative_error(a.grad, b.T @ dw), relative_error(b.grad, dw @ a.T)) < 1e-4


def test_an_unknown_gate_and_one_projection_alone(device):
    stock, ours = pair(device=device, sizes={"hidden_act": "tanh"}, target_parameters=STACKS[1:])
    assert not moe_gg.swap(ours).layers[0].fused
    assert_alike(ours, stock)


def test_transformers_own_switch():
    import moe_gg.integrations.transformers  # noqa: F401

    stock, ours = (tiny_models.build("qwen3_moe") for _ in range(2))
    ours.set_experts_implementation("moe_gg")
    assert_alike(with_lora(ours), with_lora(stock))


def test_a_bias_stays_with_peft():
    stock, ours = pair("gpt_oss", target_parameters=[*STACKS, "experts.down_proj_bias"])
    assert_alike(ours, stock)


def test_a_forward_that_reads_the_weights_finds_the_update_in_them():
    stock, ours = (tiny_models.build("qwen3_moe") for _ in range(2))

    class Reading(type(stock.model.layers[0].mlp.experts)):
        def forward(self, *inputs):
            return super().forward(*inputs) + self.down_proj[0, :, 0]

    for model in stock, ours:
        model.model.layers[0].mlp.experts.__class__ = Reading
    moe_gg.swap(ours)
    got, want = (with_lora(model)(IDS).logits for model in (ours, stock))
    assert relative_error(got, want) < 1e-4


def test_several_adapters_rslora_and_none(device):
    stock, ours = pair(device=device)
    for model in stock, ours:
        torch.manual_seed(2)
        model.add_adapter("second", config(r=3, use_rslora=True))
    seen = []
    for active in ["default", "second"], ["second"], ["default"]:
        for model in stock, ours:
            model.base_model.set_adapter(active)
        seen.append(assert_alike(ours, stock))
    with torch.no_grad(), stock.disable_adapter(), ours.disable_adapter():
        seen.append(ours(IDS.to(device)).logits)
        assert relative_error(seen[-1], stock(IDS.to(device)).logits) < 1e-4
    assert all(relative_error(each, seen[0]) > 0.05 for each in seen[1:])


def test_a_merged_adapter_counts_once():
    stock, ours = pair()
    want = stock(IDS).logits
    ours.merge_adapter()
    assert relative_error(ours(IDS).logits, want) < 1e-4
    ours.unmerge_adapter()
    assert_alike(ours, stock)
    assert relative_error(ours.merge_and_unload()(IDS).logits, want) < 1e-4


def test_the_recipe_casts_only_the_base(device):
    """Under fp8, peft's sum would round most of so small an update away."""
    stock, ours = pair(device=device, lora_alpha=0.004)
    moe_gg.swap(ours, "fp8")
    inputs = [t.to(device) for t in (torch.randn(32, 64), torch.randint(8, (32, 2)), torch.rand(32, 2))]

    def change(model):
        for name, factor in model.named_parameters():
            factor.data *= "base_layer.lora_B" not in name  # the activation would be cast differently
        experts = model.model.model.layers[0].mlp.experts
        with model.disable_adapter():
            base = experts(*inputs)
        return experts(*inputs) - base

    assert relative_error(change(ours), change(stock)) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast(reentrant, device):
    stock, ours = pair(device=device, sizes={"num_experts_per_tok": tiny_models.EXPERTS})
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    want = results(stock)
    with torch.autocast(device, torch.bfloat16), never_added():
        got = results(ours)
    assert got.keys() == want.keys()
    assert 1e-3 < max(relative_error(got[name], want[name]) for name in want) < 0.1


def test_the_gradients_need_no_copy(device):
    ours = pair(device=device)[1]
    arriving = {}
    for name, factor in ours.named_parameters():
        if factor.requires_grad:
            factor.register_hook(lambda grad, name=name: arriving.update({name: grad.data_ptr()}))
    gradients = results(ours)
    assert len(arriving) == 8 and all(gradients[name].data_ptr() == arriving[name] for name in arriving)


def test_a_saved_adapter_is_pefts_own(tmp_path):
    for model, folder in zip(pair("gpt_oss"), ("stock", "ours"), strict=True):
        model.save_pretrained(tmp_path / folder)
    saved = [(tmp_path / folder / "adapter_model.safetensors").read_bytes() for folder in ("stock", "ours")]
    assert saved[0] == saved[1]
    loaded = peft.PeftModel.from_pretrained(tiny_models.build("gpt_oss"), tmp_path / "ours")
    assert relative_error(model(IDS).logits, loaded(IDS).logits) < 1e-4


def test_unswap_gives_peft_its_wrappers_back():
    stock, ours = pair()
    moe_gg.unswap(ours)
    assert b"moe_gg" not in pickle.dumps(ours)
    assert torch.equal(ours(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("make", [pair, packed_pair])
def test_copies_use_their_own_factors(make):
    stock, ours = make()
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    for parameter in ours.parameters():
        parameter.data.zero_()
    for each in copies:
        assert_alike(each, stock)


def test_the_weights_are_freed_without_the_garbage_collector():
    ours = pair()[1]
    gc.collect()
    weight = weakref.ref(ours.model.model.layers[0].mlp.experts.get_base_layer().down_proj)
    del ours
    assert weight() is None


def test_a_call_that_ends_leaves_another_threads_factors_alone():
    experts = pair()[1].model.model.layers[0].mlp.experts
    inputs = torch.randn(8, 64), torch.randint(8, (8, 2)), torch.rand(8, 2)
    want = experts(*inputs)

    def overtake(*_):
        hook.remove()
        (other := threading.Thread(target=experts, args=inputs)).start()
        other.join()

    hook = experts.get_base_layer().register_forward_pre_hook(overtake)
    assert torch.equal(experts(*inputs), want)


def test_a_rank_beyond_the_kernels():
    stock, ours = pair(r=513)
    with pytest.warns(UserWarning, match="up to rank 512"):
        assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-4
    with pytest.raises(ValueError, match="up to rank 512"):
        packed_pair(r=513)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "backend", "whole"),
    [(pair, "auto", False), (packed_pair, "triton", False), (pair, "auto", True)],
)
# With the `kernels` package installed, transformers' own attention sets a variable under the checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_decoder_layers_compile_whole_and_once(make, backend, whole, device):
    torch.compiler.reset()
    stock, ours = make(device=device, target_modules=["q_proj"])
    moe_gg.swap(ours, backend=backend)
    counter = CompileCounterWithBackend("aot_eager")
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    if whole:
        ours.model.disable_input_require_grads()
    for part in [ours] if whole else ours.model.model.layers:
        part.compile(fullgraph=True, backend=counter)
    adapted = assert_alike(ours, stock)
    assert counter.frame_count == 1
    with stock.disable_adapter(), ours.disable_adapter():
        got, want = (model.eval()(IDS.to(device), use_cache=False).logits for model in (ours, stock))
    assert relative_error(got, want) < 1e-4 < 0.05 < relative_error(got, adapted)


# moe_gg.MoE


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_the_layer_needs_no_call(activation, device):
    layer = moe_gg.MoE(32, 24, 4, 2, activation=activation, bias=True, shared_hidden_dim=16, device=device)
    up = "gate_up_proj" if activation == "swiglu" else "up_proj"
    ours = with_lora(layer, target_parameters=[up, "down_proj"])
    stock, x = copy.deepcopy(ours), torch.randn(20, 32, device=device)
    for module in stock.modules():
        vars(module).pop("forward", None)

    def run(model):
        out = model(x)
        return out, *torch.autograd.grad(out.sin().sum(), [p for p in model.parameters() if p.requires_grad])

    want = run(stock)
    with never_added():
        got = run(ours)
    assert len(got) == 9 and max(map(relative_error, got, want)) < 1e-4


@pytest.mark.slow
def test_a_new_process_has_no_hook_until_it_opens_a_model(tmp_path):
    ours = tiny_models.build("qwen3_moe")
    moe_gg.swap(ours, experts="mxfp4")
    torch.save((ours, want := with_lora(copy.deepcopy(ours))(IDS).logits), tmp_path / "saved")
    script = """if True:
        import sys, torch, moe_gg
        assert "peft" not in sys.modules and not torch.nn.modules.module._global_module_registration_hooks
        model, want = torch.load(sys.argv[1], weights_only=False)
        sys.path.append("tests/helpers")
        from adapted import IDS, with_lora
        assert with_lora(model)(IDS).logits.allclose(want, atol=1e-5)
    """
    assert want.any()
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], cwd=ROOT).returncode == 0


# Packed experts


@pytest.mark.slow_except("qwen3_moe-nvfp4", "gpt_oss-mxfp4")
@pytest.mark.parametrize("experts", ["nvfp4", "mxfp4", "fp8_128x128"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_packed_experts_train_as_their_decoded_values_do(family, experts, device):
    stock, ours = packed_pair(family, experts, device, WIDE if experts == "fp8_128x128" else None)
    assert_alike(ours, stock)


def test_packing_under_an_adapter_and_loading_one_onto_packed_experts(tmp_path):
    stock, ours = pair()[0], pair()[1]
    moe_gg.swap(ours, experts="nvfp4")
    want = assert_alike(ours, decoded_copy(ours, stock))
    ours.save_pretrained(tmp_path)
    moe_gg.swap(base := tiny_models.build("qwen3_moe"), experts="nvfp4")
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, want)


@pytest.mark.parametrize("order", ["swap_first", "peft_first"])
@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_merging_into_packed_experts_is_refused_before_anything_changes(merge, order):
    ours = (packed_pair if order == "swap_first" else pair)(target_modules=["q_proj"])[1]
    moe_gg.swap(ours, experts="nvfp4")
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match='experts="bf16"'):
        getattr(ours, merge)()
    with pytest.raises(ValueError, match='experts="bf16"'):
        ours.model.model.layers[0].mlp.experts.merge()
    after = ours.state_dict()
    assert after.keys() == before.keys() and all(torch.equal(after[key], before[key]) for key in before)


def test_an_adapter_beside_packed_experts_merges():
    stock, ours = packed_pair(target_modules=["q_proj"], target_parameters=None)
    assert relative_error(ours.merge_and_unload()(IDS).logits, stock(IDS).logits) < 1e-4


@pytest.mark.slow
def test_all_linear_at_rank_256_which_peft_doubles_for_gate_and_up(device):
    stock, ours = packed_pair(device=device, r=256, target_modules="all-linear", target_parameters=None)
    assert max(max(m.r.values()) for m in ours.modules() if hasattr(m, "parameter_name")) == 512
    assert_alike(ours, stock)


def test_factors_narrower_than_the_model_after_prepare_model_for_kbit_training():
    # Every expert is chosen, or bf16's rounding could break a router's tie.
    ours, stock = (tiny_models.build("qwen3_moe", num_experts_per_tok=8).bfloat16() for _ in range(2))
    moe_gg.swap(ours, experts="nvfp4")
    decoded_copy(ours, stock.float())
    stock.model.rotary_emb = ours.model.rotary_emb
    peft.prepare_model_for_kbit_training(ours)
    for model in ours, stock:
        torch.manual_seed(1)
        model.add_adapter(config())
    got, want = results(ours), results(stock)
    assert got.keys() == want.keys() and max(relative_error(got[name], want[name]) for name in want) < 0.03


@pytest.mark.parametrize("order", ["swap_first", "peft_first"])
def test_experts_in_modules_to_save_train_unless_they_are_packed(order):
    def adapt(model):
        return with_lora(
            model, target_modules=["q_proj"], target_parameters=None, modules_to_save=["experts"]
        )

    def swapped(**options):
        model = tiny_models.build("qwen3_moe")
        model = adapt(model) if order == "peft_first" else model
        moe_gg.swap(model, **options)
        return model if order == "peft_first" else adapt(model)

    assert_alike(swapped(), adapt(tiny_models.build("qwen3_moe")))
    with pytest.raises(ValueError, match="modules_to_save"):
        swapped(experts="nvfp4")


def test_packing_that_fails_halfway_leaves_each_layer_right(monkeypatch):
    stock, calls, pack = pair()[0], [], packing.packed

    def fail_in_the_second_layer(*args):
        calls.append(args)
        if len(calls) == 4:
            raise torch.OutOfMemoryError
        return pack(*args)

    monkeypatch.setattr(packing, "packed", fail_in_the_second_layer)
    with pytest.raises(torch.OutOfMemoryError):
        moe_gg.swap(ours := copy.deepcopy(stock), experts="nvfp4")
    assert len(storage.packed_modules(ours)) == 1
    assert_alike(ours, decoded_copy(ours, stock))
    assert [layer.packed for layer in moe_gg.swap(ours, experts="nvfp4").layers] == ["nvfp4"] * 2


def test_few_of_our_calls_precede_the_experts():
    block, calls = packed_pair()[1].model.model.layers[0].mlp, []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("moe_gg."):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        block(torch.randn(1, 4, tiny_models.HIDDEN))
    finally:
        sys.setprofile(None)
    assert calls.index("moe_experts") <= 35, " ".join(calls[:40])


def test_a_release_of_peft_that_is_too_old_or_lacks_a_name_is_refused(monkeypatch):
    ours = pair()[1]
    del ours.model.model.layers[0].mlp.experts._did_swap_in_out_features
    with pytest.raises(ImportError, match=f"cannot run LoRA on experts with peft {peft.__version__}"):
        ours(IDS)
    monkeypatch.setattr(peft, "__version__", "0.19.1")
    with pytest.raises(ImportError, match="needs peft 0.20 or later, and this is 0.19.1"):
        pair()
