"""What a compiled model does on each call: lay the batch out, plan its memory, and run its layers."""

import contextlib
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.steering import is_steered
from moe_gg.integrations.step import attention, layers, loss, memory
from moe_gg.integrations.step.batch import Arguments, Batch, lay_out, tokens_of
from moe_gg.integrations.step.compiled import Compiler, separately
from moe_gg.integrations.step.graphs import Graphs, Inputs
from moe_gg.integrations.step.report import CompileReport, cause_of
from moe_gg.integrations.step.snapshot import Snapshot

Forward = Callable[..., Any]

_MOST_TO_GRAPH = 2**24  # tokens times their width. From there on, an H100 takes longer than its host
_LOGIT_BYTES = 14  # in bf16 and fp32, with their gradients
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels")


class Settings(NamedTuple):
    stack: str  # the name of the decoder layers in the backbone
    checkpointing: int | Literal["auto"]
    cuda_graphs: bool | Literal["auto"]
    options: Arguments


class Step:
    """What a compiled model carries as `moe_gg_step`, on its backbone and on the model that has the head."""

    def __init__(self, settings: Settings, report: CompileReport) -> None:
        self.settings, self.report = settings, report
        self.compiler = Compiler(settings.options, self._failed)
        self.chunk_loss = torch.compile(separately(loss.chunk_loss), **settings.options)
        self.snapshot: Snapshot | None = None
        self.graphs = Graphs()
        self.capturable = bool(settings.cuda_graphs)
        self.costs: dict[Hashable, float] = {}  # see `memory.Plan`
        self.kept = torch.inf  # bytes a token, in the last step that had no graph and no need of checkpoints
        self.separates_documents: bool | None = None
        self.scored: Tensor | None = None  # during a call with labels, which positions have one
        self.vocabulary = 0  # during a call that makes whole logits, their width
        attention.register()

    def _failed(self, reason: str) -> None:
        self.costs.clear()  # a stock layer keeps more
        self.report.layers += f"; {reason}"
        warnings.warn(f"moe_gg.compile: {reason}", stacklevel=1)

    def with_head(self, forward: Forward, model: Any, given: Arguments) -> object:
        """Run the model that has the output head."""
        with contextlib.ExitStack() as undo:
            undo.callback(vars(self).update, scored=None, vocabulary=0)
            self.vocabulary = model.config.get_text_config().vocab_size
            if isinstance(given.get("labels"), Tensor):
                if reason := loss.obstacle(model):
                    self.report.loss = f"as stock: {reason}"
                    self.scored = (loss.next_labels(**given) != given.get("ignore_index", -100)).cpu()
                else:
                    self.scored = undo.enter_context(loss.without_logits(model, given, self.chunk_loss))
                    self.vocabulary = 0
            return forward(**given)

    def backbone(self, forward: Forward, backbone: Any, given: Arguments) -> object:
        """Run the decoder. A call that uses a cache, as `generate()`'s do, is left as it is."""
        config, present = backbone.config, {name: each for name, each in given.items() if each is not None}
        if (
            present.get("use_cache", not backbone.training and getattr(config, "use_cache", False))
            or any(hasattr(value, "get_seq_length") for value in present.values())
            or present.get("output_attentions", config.output_attentions)
            or not present.keys() & {"input_ids", "inputs_embeds"}
        ):
            return forward(**given)
        given = {name: each for name, each in present.items() if name not in _FOR_THE_LOSS}
        given["use_cache"] = False
        training = torch.is_grad_enabled() and backbone.training
        if self.snapshot is None or (training and not self.snapshot.holds()):
            self.snapshot = self._examine(backbone)
        batch = Batch(given)
        steered = is_steered(backbone)  # hooks then follow each token, in its place and in eager mode
        if not (steered or self.attention_obstacle):
            flash = "flash" in config._attn_implementation
            batch = lay_out(given, self.scored, flash, partial(self._separates, forward, backbone))
        call = _Call(self, forward, config, self.snapshot, batch, steered)
        return call.train() if training else batch.run(batch.length, call.decoder)

    def _examine(self, backbone: nn.Module) -> Snapshot:
        stack: Any = backbone.get_submodule(self.settings.stack)
        self.layers = layers.describe(backbone, stack)
        self.attention_obstacle = attention.obstacle(backbone, stack)
        self.needs_blocks = attention.needs_blocks(backbone.config, stack)
        self.graphs.clear()
        return Snapshot(backbone)

    def _separates(self, forward: Forward, backbone: nn.Module) -> bool:
        if self.separates_documents is None:
            self.separates_documents = attention.separates_documents(forward, backbone)
        return self.separates_documents


class _Call:
    """One call of the backbone."""

    def __init__(
        self, step: Step, forward: Forward, config: Any, snapshot: Snapshot, batch: Batch, steered: bool
    ) -> None:
        self.step, self.forward, self.config, self.snapshot = step, forward, config, snapshot
        self.batch, self.steered = batch, steered
        tokens = tokens_of(batch.given)
        self.device = tokens.device
        self.head_bytes = _LOGIT_BYTES * step.vocabulary * tokens.shape[:2].numel() or 4 * loss.CHUNK
        self.checkpointed: list[int] = []

    def decoder(self, inputs: Inputs, plan: memory.Plan | None = None) -> object:
        step, given, fixed = self.step, inputs | self.batch.constants, self.step.settings.checkpointing
        compiler = None if self.steered or step.settings.options.get("disable") else step.compiler
        config = self.config if self.batch.our_attention else None
        each = layers.Pass(step.layers, compiler, config, plan, 0 if fixed == "auto" else fixed)
        self.checkpointed = each.checkpointed
        if self.batch.our_attention:  # with no mask the model looks for documents, and waits for the device
            tokens = tokens_of(given)
            given["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        masks = partial(attention.mask_for, given.pop("first", None), step.needs_blocks)
        with each.running(), attention.masks_from(masks):
            return self.forward(**given)

    def train(self) -> object:
        batch, graphs, parameters = self.batch, self.step.graphs, self.snapshot.trainable()
        if parameters and not (self.steered or graphs.busy) and self._wants_graphs():
            kind, fits = batch.kind, partial(self._graph_fits, parameters)
            if length := graphs.choose(kind, batch.length, batch.row is not None, fits):
                return batch.run(length, partial(self._replay, kind, length, parameters))
        return batch.run(batch.length, partial(self._launch, batch.length, parameters))

    def _launch(self, length: int, parameters: list[Tensor], inputs: Inputs) -> object:
        """Run the layers from the host, with the checkpoints that were asked for or that memory needs."""
        step, plan = self.step, None
        users = any(layers.users_checkpoint(layer.module) for layer in step.layers)
        if step.settings.checkpointing == "auto" and not users:
            besides = self.head_bytes + sum(p.nbytes for p in parameters if p.grad is None)
            kinds = [(layer.kind, self.steered, self.batch.our_attention) for layer in step.layers]
            plan = memory.Plan(step.costs, kinds, length, lambda kept: self._make_room(kept + besides))
        before = memory.allocated_bytes(self.device)
        output = self.decoder(inputs, plan)
        kept = memory.allocated_bytes(self.device) - before
        step.kept = torch.inf if plan and self.checkpointed else kept / length
        count, why = len(self.checkpointed), "as memory needs" if plan else "as was asked"
        step.report.checkpointing = f"{count} of {len(step.layers)} layers in the last step, {why}"
        return output

    def _make_room(self, needed: int) -> bool:
        """Say whether so many bytes are free, if need be once the graphs have given theirs back."""
        graphs, free = self.step.graphs, memory.free_bytes(self.device)
        if graphs.reserved and needed > free - graphs.reserved and not graphs.busy:
            graphs.clear()
        return needed <= free - graphs.reserved

    def _wants_graphs(self) -> bool:
        step, tokens, reason = self.step, self.batch.length, self.snapshot.obstacle
        if not step.capturable:
            return False
        if self.device.type != "cuda" or self.device.index != torch.cuda.current_device():
            reason = "the model is not on the current CUDA device"
        elif torch.cuda.is_current_stream_capturing():
            reason = "the step is inside a graph of yours"
        elif step.settings.cuda_graphs == "auto" and tokens * self.config.hidden_size >= _MOST_TO_GRAPH:
            reason = f"at {tokens:,} tokens the GPU sets the pace"
        if reason and not step.graphs.by_key:
            step.report.cuda_graphs = f"none: {reason}"
        return reason is None

    def _graph_fits(self, parameters: list[Tensor], length: int) -> bool:
        # Gradients exist twice. While they accumulate, an optimizer's two moments may be still to come.
        copies = 2 if parameters[0].grad is None else 4
        needed = 1.15 * self.step.kept * length + self.head_bytes + copies * sum(p.nbytes for p in parameters)
        if not (fits := needed <= memory.free_bytes(self.device)) and not self.step.graphs.by_key:
            self.step.report.cuda_graphs = f"none at {length:,} tokens: memory is short"
        return fits

    def _replay(self, kind: Hashable, length: int, parameters: list[Tensor], inputs: Inputs) -> object:
        step, graphs = self.step, self.step.graphs
        if (kind, length) not in graphs.by_key:
            try:
                graphs.capture(kind, length, self.decoder, inputs, self.snapshot)
            except RuntimeError as error:
                step.capturable = False
                step.report.cuda_graphs = f"none: the step cannot be captured: {cause_of(error)}"
            else:
                step.report.cuda_graphs = f"captured {len(graphs.by_key)}, of up to {graphs.tokens:,} tokens"
        if step.capturable:
            return graphs.replay(kind, length, inputs, parameters)
        graphs.clear()
        return self._launch(length, parameters, inputs)
