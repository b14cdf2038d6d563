"""However a layer comes to be, its weights are drawn as documented, and loaded ones are kept."""

import pytest
import torch

from moe_gg import MoE

OPTIONS = {"bias": True, "shared_hidden_dim": 32}


def assert_drawn(layer):
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias"):
            assert not tensor.any(), name
        else:
            bound = tensor.shape[-1] ** -0.5
            assert tensor.abs().max() <= bound and len(tensor.flatten(1).unique(dim=0)) == len(tensor), name
            assert tensor.std().item() == pytest.approx(bound / 3**0.5, rel=0.1), name


def test_to_empty_draws_every_layer_apart_and_leaves_the_generator_alone(device, dirty_memory):
    layers, before = [MoE(64, 32, 8, 2, **OPTIONS, device="meta") for _ in range(2)], torch.get_rng_state()
    for layer in layers:
        assert_drawn(layer.to_empty(device=device))
    assert not torch.equal(layers[0].experts.down_proj, layers[1].experts.down_proj)
    assert torch.equal(torch.get_rng_state(), before)


def test_values_assigned_to_a_meta_layer_are_kept():
    source, layer = MoE(64, 32, 8, 2), MoE(64, 32, 8, 2, device="meta")
    source.router.selection_bias.normal_()
    want = {key: value.clone() for key, value in source.state_dict().items()}
    layer.router.load_state_dict(source.router.state_dict(), assign=True)
    layer.experts.gate_up_proj, layer.experts.down_proj = source.experts.weights()[:2]
    assert all(torch.equal(value, want[key]) for key, value in layer.to("cpu").state_dict().items())


def test_a_transformers_model_keeps_what_its_author_put_in_a_layer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Sparse(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.layers[0].mlp = MoE(64, 32, 8, 2)
            self.layers[0].mlp.experts.down_proj.data.fill_(3)
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if hasattr(module, "gate_up_proj"):
                torch.nn.init.constant_(module.gate_up_proj, 2)

    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1)
    assert (Sparse(config).layers[0].mlp.experts.down_proj == 3).all()
    transformers.LlamaModel(config).save_pretrained(tmp_path)
    assert (Sparse.from_pretrained(tmp_path).layers[0].mlp.experts.gate_up_proj == 2).all()


@pytest.mark.parametrize("resets", [False, True], ids=["no_override", "init_weights_resets"])
def test_inside_from_pretrained(resets, tmp_path, request):
    transformers = pytest.importorskip("transformers")

    class Sparse(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.layers[0].mlp = MoE(64, 32, 8, 2, **OPTIONS)
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if resets and isinstance(module, MoE):
                module.reset_parameters()

    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(tmp_path)
    torch.use_deterministic_algorithms(True)  # raw memory then holds NaN
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = Sparse.from_pretrained(tmp_path)
    layer = model.layers[0].mlp
    assert_drawn(layer)

    layer.router.selection_bias.normal_()
    model.save_pretrained(tmp_path)
    loaded = Sparse.from_pretrained(tmp_path, dtype=torch.bfloat16).layers[0].mlp
    assert torch.equal(loaded.router.selection_bias, layer.router.selection_bias)
    assert all(map(torch.equal, loaded.parameters(), layer.bfloat16().parameters()))
    loaded.reset_parameters()
    assert not any(
        torch.equal(a, b) for a, b in zip(loaded.parameters(), layer.parameters(), strict=True) if b.any()
    )
