"""A byte-level transformer whose feed-forward layers are `MoE`. B sequences, S positions, H heads."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moe_gg.cli.train.config import Config
from moe_gg.layers.moe import MoE

_BYTES = 256


def _rotate(x: Tensor) -> Tensor:
    """Applies rotary position embeddings to [..., S, head width]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    frequencies = torch.logspace(0, -4, pairs.shape[-1], device=x.device)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * frequencies
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: Config, index: int, backend: str) -> None:
        super().__init__()
        model = config.model
        self.heads = model.heads
        self.attention_norm = nn.RMSNorm(model.dim, eps=1e-6)
        self.query_key = nn.Linear(model.dim, 2 * model.dim, bias=False)
        self.value = nn.Linear(model.dim, model.dim, bias=False)
        self.out = nn.Linear(model.dim, model.dim, bias=False)
        self.moe_norm = nn.RMSNorm(model.dim, eps=1e-6)
        stays_bf16 = index in model.bf16_layers or index - model.layers in model.bf16_layers
        sizes = model.dim, model.hidden_dim, model.num_experts, model.top_k
        options = {name: getattr(model, name) for name in ("activation", "shared_hidden_dim", "routing")}
        self.moe = MoE(*sizes, **options, recipe="bf16" if stays_bf16 else config.precision, backend=backend)

    def forward(self, x_BSD: Tensor) -> Tensor:
        normed = self.attention_norm(x_BSD)
        query_key = rearrange(self.query_key(normed), "B S (two H d) -> two B H S d", two=2, H=self.heads)
        query, key = _rotate(query_key)
        value = rearrange(self.value(normed), "B S (H d) -> B H S d", H=self.heads)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x_BSD = x_BSD + self.out(rearrange(mixed, "B H S d -> B S (H d)"))
        return x_BSD + self.moe(self.moe_norm(x_BSD))


class ByteModel(nn.Module):
    def __init__(self, config: Config, backend: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTES, config.model.dim)
        self.blocks = nn.Sequential(*(Block(config, index, backend) for index in range(config.model.layers)))
        self.norm = nn.RMSNorm(config.model.dim, eps=1e-6)
        self.head = nn.Linear(config.model.dim, _BYTES, bias=False)
        if config.train.freeze_experts:
            for layer in self.moe_layers():
                layer.experts.requires_grad_(False)

    def moe_layers(self) -> list[MoE]:
        return [module for module in self.modules() if isinstance(module, MoE)]

    def logits(self, bytes_BS: Tensor) -> Tensor:
        """Returns the logits of the next byte at each position: fp32 [B, S, 256]."""
        # A GEMM stands in for the look-up, whose gradient on CUDA differs from run to run.
        one_hot = bytes_BS[..., None] == torch.arange(_BYTES, device=bytes_BS.device)
        # Few CPUs multiply bf16 at speed, so there the model stays in fp32.
        with torch.autocast("cuda", torch.bfloat16, enabled=bytes_BS.is_cuda):
            x_BSD = (one_hot.float() @ self.embedding.weight).float()
            return self.head(self.norm(self.blocks(x_BSD))).float()

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the summed loss, in nats, of predicting each byte of [B, S + 1] from those before it."""
        windows = windows.long()
        logits = self.logits(windows[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="sum")
