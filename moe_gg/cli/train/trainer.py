"""The model, its optimizer, and one training step."""

import contextlib
import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moe_gg.cli.arguments import backend_on
from moe_gg.cli.train import ranks
from moe_gg.cli.train.config import Config
from moe_gg.cli.train.corpus import Corpus
from moe_gg.cli.train.model import ByteModel
from moe_gg.layers.experts.weight_cache import reuse_weight_casts
from moe_gg.layers.parallel.clipping import clip_grad_norm_
from moe_gg.layers.router.balancing import set_aux_loss_scale, update_balance

# The first steps of a process compile kernels. They are not timed, and a CUDA graph is captured in the last.
WARM_STEPS = 3
_DECAY_FRACTION = 0.4


def check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss} at step {step}; lower train.learning_rate")


def graph_obstacle(device: torch.device, backend: str) -> str | None:
    """Returns a phrase that says why `train.cuda_graph` has no effect here, or None if it has one."""
    if device.type != "cuda":
        return "on a CPU"
    if (name := backend_on(device, backend)) != "triton":
        return f"on the {name} backend, whose GEMMs may read the group sizes on the host"
    return None


class Trainer:
    def __init__(self, config: Config, corpus: Corpus, device: torch.device, backend: str) -> None:
        self.settings = settings = config.train
        self.corpus = corpus
        self.device = device
        if settings.batch_size < settings.micro_batches * ranks.world_size():
            raise ValueError(
                f"train.batch_size ({settings.batch_size}) must be at least train.micro_batches "
                f"({settings.micro_batches}) times the number of processes ({ranks.world_size()})"
            )
        if settings.cuda_graph and dist.is_initialized():
            raise ValueError(
                "train.cuda_graph works in a single process only; set it to false under torchrun"
            )
        torch.manual_seed(settings.seed)
        with device:
            self.model = ByteModel(config, backend)
        ranks.shard(self.model, settings.expert_parallel, device)
        set_aux_loss_scale(self.model, 1 / settings.micro_batches)

        self._graphed = settings.cuda_graph and graph_obstacle(device, backend) is None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_steps = 0
        # What changes between steps lives on the device, where a graph reads it.
        self._rate = torch.zeros((), device=device)
        self._windows = ranks.own_part(corpus.batch(settings.seed, 0, settings.batch_size)).to(device)
        self._loss = torch.zeros((), device=device)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups: list[dict[str, object]] = [
            {"params": [weight for weight in trained if weight.ndim > 1]},
            {"params": [weight for weight in trained if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups,
            lr=self._rate if self._graphed else 0.0,
            betas=(0.9, 0.95),
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=self._graphed,
        )

    def step(self, step: int) -> Tensor:
        """Trains on the batch numbered `step` and returns its mean loss, without waiting for the device."""
        settings = self.settings
        batch = self.corpus.batch(settings.seed, step, settings.batch_size)
        self._windows.copy_(ranks.own_part(batch), non_blocking=True)
        self._set_learning_rate(step)
        # Stochastic rounding draws from the global generator, whose state then needs no saving.
        torch.manual_seed(np.random.SeedSequence([settings.seed, step, ranks.rank()]).generate_state(1)[0])
        if self._graphed and self._eager_steps == WARM_STEPS - 1 and self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._update()
        if self._graph is None:
            self._update()
            self._eager_steps += 1
        else:
            self._graph.replay()
        return ranks.summed(self._loss.clone())

    def _set_learning_rate(self, step: int) -> None:
        """Sets a rate that warms up linearly, holds, and decays linearly towards zero."""
        settings = self.settings
        rising = (step + 1) / max(settings.warmup_steps, 1)
        falling = (settings.steps - step) / (_DECAY_FRACTION * settings.steps)
        rate = settings.learning_rate * min(rising, 1.0, falling)
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate.fill_(rate) if self._graphed else rate

    def _update(self) -> None:
        settings = self.settings
        # FSDP frees the weights between micro-batches, so their casts cannot be kept.
        reuse = settings.micro_batches > 1 and not dist.is_initialized()
        self._loss.zero_()
        with reuse_weight_casts(self.model, accumulate=True) if reuse else contextlib.nullcontext():
            for windows in self._windows.tensor_split(settings.micro_batches):
                loss = self.model(windows) / (settings.batch_size * settings.sequence_length)
                (loss * ranks.world_size()).backward()  # Gradients are averaged over the ranks.
                self._loss += loss.detach()
        clip_grad_norm_(self.model.parameters(), settings.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_balance(self.model)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        settings = self.settings
        windows = self.corpus.held_out(settings.eval_batches * settings.batch_size).to(self.device)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        self.model.eval()
        for batch in windows.split(settings.batch_size // settings.micro_batches):
            total += self.model(ranks.own_part(batch))
        self.model.train()
        return ranks.summed(total).item() / (len(windows) * settings.sequence_length)

    def state(self) -> dict[str, object]:
        """Returns the live weights, buffers and optimizer moments: loading into them restores the run."""
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer["state"]}
