"""A compiled model follows whatever its user changes: hooks, masks, arguments and attributes."""

import pytest
import torch
from support import relative_error

import moe_gg
from moe_gg.integrations.step.attention import Traits
from moe_gg.integrations.step.batch import lay_out

adapted = pytest.importorskip("adapted")
import recorded_graphs  # noqa: E402
from batches import assert_same, assert_same_load, batch, pair  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
UNTRACED = {"disable": True}


def logits_error(ours, eager, given, **options):
    with torch.no_grad():
        return relative_error(*(model(**given, **options).logits for model in (ours, eager)))


# Hooks


def test_a_hook_in_one_layer_runs_although_its_kind_has_been_compiled(device):
    eager, ours, report = pair(device=device)
    given = {"input_ids": batch("rows", device)["input_ids"]}
    assert logits_error(ours, eager, given) < 1e-4
    for model in eager, ours:
        model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, args, out: 2 * out)
    assert logits_error(ours, eager, given) < 1e-4
    assert moe_gg.compile(ours).layers.startswith("1 of 2 compiled whole")


def test_a_hook_sees_the_batch_in_its_own_shape(device):
    """NEFTune scales its noise by the length of the rows."""
    from transformers.integrations.neftune import activate_neftune

    eager, ours, report = pair(device=device, **UNTRACED)
    losses = []
    for model in ours, eager:
        model(**batch("right", device))
        activate_neftune(model, 50.0)
        torch.manual_seed(0)
        losses.append(model(**batch("right", device)).loss)
    assert relative_error(*losses) < 1e-5 and "neftune" in report.attention


def test_each_row_may_have_its_own_adapter(device):
    def adapt(model):
        return adapted.with_lora(model, target_modules=["q_proj"], target_parameters=None).eval()

    eager, ours, _ = pair(device=device, adapt=adapt, **UNTRACED)
    ours(**(given := batch("packed", device)))
    assert logits_error(ours, eager, given, adapter_names=["default", "__base__", "__base__"]) < 1e-4


def test_a_hook_on_the_head_gets_the_gradient_of_the_logits(device):
    found = []
    for model in pair(device=device, **UNTRACED)[:2]:
        model.lm_head.register_full_backward_hook(lambda _, d_in, d_out: found.append(d_out[0]))
        model(**batch("rows", device)).loss.backward()
    assert relative_error(*found) < 1e-4


# Attention


def test_attention_in_both_directions(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    assert_same(ours, eager, given := batch("rows", device), is_causal=False)
    for causal in True, False:
        eager.config.is_causal = ours.config.is_causal = causal
        assert logits_error(ours, eager, given) < 1e-4


def test_padding_stretches_a_dynamic_rotary_embedding(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    sizes = {"max_position_embeddings": 32, "rope_parameters": rope}
    eager, ours, _ = pair(device=device, sizes=sizes, **UNTRACED)
    assert_same(ours, eager, {name: t[1:] for name, t in batch("right", device).items()})


def test_left_padding_under_eager_attention(device):
    eager, ours, _ = pair(device=device, **UNTRACED)
    for model in eager, ours:
        model.set_attn_implementation("eager")
    assert_same(ours, eager, batch("left", device))


def test_flash_attention_keeps_documents_that_only_its_own_arguments_mark():
    given = {"input_ids": torch.ones(1, 8, dtype=torch.int64), "cu_seq_lens_q": torch.tensor([0, 3, 8])}
    traits = Traits(needs_blocks=False, flash=True, padding_attends=False, rope_by_length=False)
    assert not lay_out(given, None, traits, lambda: True).our_attention
    given["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    assert lay_out(given, None, traits, lambda: True).row.first.tolist() == [0] * 3 + [3] * 5


def test_data_parallel_is_refused():
    with pytest.raises(ValueError, match="torchrun"):
        torch.nn.DataParallel(pair(**UNTRACED)[1])


# Graphs


@pytest.fixture
def graphed(device, monkeypatch):
    if device == "cpu":
        recorded_graphs.install(monkeypatch)


def test_a_replay_that_a_change_has_made_stale_counts_no_load(graphed, device):
    eager, ours, report = pair(device=device, **UNTRACED)
    for _ in range(4):
        assert_same(ours, eager, batch("rows", device))
    assert report.cuda_graphs.startswith("captured")
    for model in eager, ours:
        model.model.layers[0].mlp.gate.norm_topk_prob = False
    assert_same(ours, eager, batch("rows", device))
    assert_same_load(ours, eager)


def test_masks_in_a_dictionary_are_never_fixed_in_a_graph(graphed, device):
    eager, ours, report = pair("gemma4_text", device, **UNTRACED)
    given = batch("rows", device)
    for hidden in 50, 50, 50, 60:  # the masks differ only where their `repr` has dots
        mask = torch.ones(3, 1, 128, 128, dtype=torch.bool, device=device).tril()
        mask[..., 70:100, 10:hidden] = False
        masks = dict.fromkeys(eager.config.layer_types, mask)
        losses = [model(**given, attention_mask=masks).loss for model in (ours, eager)]
        losses[0].backward()
        assert relative_error(*losses) < 1e-6
    assert "attention_mask" in report.cuda_graphs
