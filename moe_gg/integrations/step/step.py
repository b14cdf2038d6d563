"""What a compiled model does on each call: lay the batch out, plan its memory, and run its layers."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from moe_gg.integrations.replay.steering import is_steered
from moe_gg.integrations.step import attention, layers, loss, memory, walks
from moe_gg.integrations.step.batch import Arguments, Batch, lay_out, tokens_of
from moe_gg.integrations.step.compiled import Compiler, separately
from moe_gg.integrations.step.graphs import Graph, Graphs, Inputs, device_obstacle
from moe_gg.integrations.step.memory import Recompute
from moe_gg.integrations.step.report import CompileReport, cause_of
from moe_gg.integrations.step.survey import Survey
from moe_gg.layers.modules import attributes
from moe_gg.layers.router.swapped import current

Forward = Callable[..., Any]

_MOST_TO_GRAPH = 2**25  # tokens times their width. From there on, an H100 takes longer than its host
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
        self.survey: Survey | None = None  # of the model in training steps
        self.other_surveys: deque[Survey] = deque(maxlen=2)  # DPO evaluates with and without its adapter
        self.failures: list[str] = []  # why kinds of layer did not compile
        self.graphs = Graphs()
        self.trees: dict[type, walks.Tree] = {}  # by the class of the model, or of peft's around it
        self.capturable = bool(settings.cuda_graphs)
        self.costs: dict[Hashable, float] = {}  # see `memory.Plan`
        self.kept = torch.inf  # bytes a token, in the last step that had no graph and no need of checkpoints
        self.separates_documents: bool | None = None  # the model is asked, unless a caller has set it
        self.scored: Tensor | None = None  # during a call with labels, which positions have one
        self.vocabulary = 0  # during a call that makes whole logits, their width
        attention.register()

    def _failed(self, reason: str) -> None:
        self.costs.clear()  # a stock layer keeps more
        self.failures.append(reason)
        self.report.layers += f"; {reason}"
        warnings.warn(f"moe_gg.compile: {reason}", stacklevel=1)

    def with_head(self, forward: Forward, model: Any, given: Arguments) -> object:
        """Run the model that has the output head."""
        with contextlib.ExitStack() as undo:
            undo.callback(vars(self).update, scored=None, vocabulary=0)
            self.vocabulary = model.config.get_text_config().vocab_size
            if isinstance(given.get("labels"), Tensor):
                targets = loss.next_labels(**given).cpu()
                self.scored = targets != given.get("ignore_index", -100)
                self.report.loss = loss.summary(reason := loss.obstacle(model))
                if reason is None:
                    undo.enter_context(
                        loss.without_logits(model, given, targets, self.scored, self.chunk_loss)
                    )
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
        if not (torch.is_grad_enabled() and backbone.training):
            call = self._call(forward, backbone, self._other_survey(backbone), given)
            return call.batch.run(call.batch.length, call.decoder)
        call = self._call(forward, backbone, self.survey or self.examine(backbone), given)
        # A graph starts first, so that the device works during the long check. A stale result is dropped.
        output = call.replay() if call.snapshot.in_place() else None
        if not call.snapshot.holds():
            if output is not None and self.graphs.last:
                self.graphs.last.uncount()
            output = None  # which frees the graphs' memory
            call = self._call(forward, backbone, self.examine(backbone), given)
            output = call.replay()
        return call.train() if output is None else output

    def _call(self, forward: Forward, backbone: Any, survey: Survey, given: Arguments) -> "_Call":
        batch = Batch(given)
        steered = is_steered(backbone)  # hooks then follow each token, in its place and in eager mode
        if not (steered or survey.attention_obstacle):
            batch = lay_out(given, self.scored, survey.traits, partial(self._separates, forward, backbone))
        return _Call(self, forward, backbone.config, survey, batch, steered)

    def examine(self, backbone: nn.Module) -> Survey:
        """Survey the model before its first training step, and whenever it has changed."""
        self.graphs.clear()
        self.trees.clear()  # these and the surveys may hold modules that are gone
        self.other_surveys.clear()
        self.survey = Survey(backbone, self.settings.stack, trains=True)
        self.survey.fill_in(self.report, self.failures)
        return self.survey

    def _other_survey(self, backbone: nn.Module) -> Survey:
        """Return a survey for a call that does not train. Such a call leaves the graphs alone."""
        survey = next((each for each in self.other_surveys if each.snapshot.tables.hold()), None)
        if survey is None:
            self.other_surveys.append(survey := Survey(backbone, self.settings.stack, trains=False))
        return survey

    def _separates(self, forward: Forward, backbone: nn.Module) -> bool:
        if self.separates_documents is None:
            self.separates_documents = attention.separates_documents(forward, backbone)
        return self.separates_documents


class _Call:
    """One call of the backbone."""

    def __init__(
        self, step: Step, forward: Forward, config: Any, survey: Survey, batch: Batch, steered: bool
    ) -> None:
        self.step, self.forward, self.config = step, forward, config
        self.layers, self.traits, self.snapshot = survey.layers, survey.traits, survey.snapshot
        self.batch, self.steered = batch, steered
        self.compiler = None if steered or step.settings.options.get("disable") else step.compiler
        tokens = tokens_of(batch.given)
        self.device = tokens.device
        self.head_bytes = _LOGIT_BYTES * step.vocabulary * tokens.shape[:2].numel() or 4 * loss.CHUNK
        self.checkpointed: list[Recompute] = []
        self.due: set[int] = set()  # the lengths to capture

    def decoder(self, inputs: Inputs, plan: memory.Plan | None = None) -> object:
        """Run the model's own forward on the inputs as laid out, with our layers and attention."""
        given, fixed = inputs | self.batch.constants, self.step.settings.checkpointing
        config = self.config if self.batch.our_attention else None
        each = layers.Pass(self.layers, self.compiler, config, plan, 0 if fixed == "auto" else fixed)
        self.checkpointed = each.checkpointed
        real = given.pop("real", None)  # the tokens that count in the experts' load
        mask = given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            real = mask.flatten() != 0
        if self.batch.our_attention:  # with no mask the model looks for documents, and waits for the device
            tokens = tokens_of(given)
            given["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        masks = partial(attention.mask_for, given.pop("first", None), self.traits.needs_blocks)
        with each.running(), attention.masks_from(masks), attributes(current, real=real):
            return self.forward(**given)

    def replay(self) -> object | None:
        """Run the layers' graph, if there is one and no capture is due."""
        if not self._wants_graphs():
            return None
        self.due = self.step.graphs.due(self.batch.kind, self.batch.length)
        return None if self.due else self._replay()

    def _replay(self) -> object | None:
        graphs, kind = self.step.graphs, self.batch.kind
        length = graphs.serving(kind, self.batch.length)
        return length and self.batch.run(length, partial(graphs.replay, kind, length, self.snapshot))

    def train(self) -> object:
        """Capture what is due and replay it, or else run the layers from the host."""
        batch, parameters = self.batch, self.snapshot.trainable()
        if self.due:
            self._capture(parameters)
            if (output := self._replay()) is not None:
                return output
        return batch.run(batch.length, partial(self._launch, batch.length, parameters))

    def _launch(self, length: int, parameters: list[Tensor], inputs: Inputs) -> object:
        """Run the layers from the host, with the checkpoints that were asked for or that memory needs."""
        step, plan, before = self.step, None, memory.allocated_bytes(self.device)
        users = any(layers.users_checkpoint(layer.module) for layer in self.layers)
        if step.settings.checkpointing == "auto" and not users:
            gradients = sum(p.nbytes for p in parameters if p.grad is None)
            free = memory.free_bytes(self.device) + before
            kinds = [(layer.kind, self.steered, self.batch.our_attention) for layer in self.layers]
            levels = [*Recompute] if self.compiler else [Recompute.NOTHING, Recompute.EVERYTHING]
            # Gradients grow as activations are freed, so the peak comes at one end of the backward pass.
            room = partial(self._make_room, free - self.head_bytes, before + gradients)
            plan = memory.Plan(step.costs, kinds, length, levels, room)
        output = self.decoder(inputs, plan)
        kept = memory.allocated_bytes(self.device) - before
        step.kept = torch.inf if plan and self.checkpointed else kept / length
        count, why = len(self.checkpointed), "as memory needs" if plan else "as was asked"
        step.report.checkpointing = f"{count} of {len(self.layers)} layers in the last step, {why}"
        if cheaply := self.checkpointed.count(Recompute.POINTWISE):
            step.report.checkpointing += f"; {cheaply} of them repeat no GEMM"
        return output

    def _make_room(self, limit: float, at_end: float, kept: float, working: float) -> bool:
        """Say whether the pass stays within the limit, if need be once the graphs are dropped.

        at_end: the bytes in use when backward ends. kept: those that the remaining layers will keep.
        """
        graphs, peak = self.step.graphs, max(memory.allocated_bytes(self.device) + kept, at_end) + working
        if graphs.reserved and peak > limit - graphs.reserved and not graphs.busy:
            graphs.clear()
        return peak <= limit - graphs.reserved

    def _wants_graphs(self) -> bool:
        step, tokens, reason = self.step, self.batch.length, self.snapshot.obstacle
        if not step.capturable or self.steered or step.graphs.busy or not self.snapshot.trains:
            return False
        if unavailable := device_obstacle(self.device):
            reason = unavailable
        elif name := self.batch.fixed_in_graph():
            reason = f"a graph would keep the first value of {name}"
        elif not self._gains(tokens):
            reason = f"at {tokens:,} tokens the GPU sets the pace"
        if reason and not step.graphs.by_key:
            step.report.cuda_graphs = f"none: {reason}"
        return reason is None

    def _gains(self, length: int) -> bool:
        return self.step.settings.cuda_graphs != "auto" or length * self.config.hidden_size < _MOST_TO_GRAPH

    def _capture(self, parameters: list[Tensor]) -> None:
        step, graphs, free = self.step, self.step.graphs, memory.free_bytes(self.device)
        # Gradients exist twice. While they accumulate, an optimizer's two moments may be still to come.
        copies = 2 if parameters[0].grad is None else 4
        free -= self.head_bytes + copies * sum(p.nbytes for p in parameters)
        free += sum(each.nbytes for each in graphs.gradients.values())
        if not (lengths := {n for n in self.due if self._gains(n) and 1.15 * step.kept * n <= free}):
            if not graphs.by_key:
                step.report.cuda_graphs = f"none at {self.batch.length:,} tokens: memory is short"
            return

        def make(length: int) -> Graph:
            return Graph(self.decoder, self.batch.inputs(length)[0], self.snapshot)

        fits_beside = 1.15 * step.kept * max(lengths) <= free - graphs.reserved
        try:
            graphs.capture(self.batch.kind, lengths, make, fits_beside)
            step.report.cuda_graphs = f"captured {len(graphs.by_key)}, of up to {graphs.tokens:,} tokens"
        except RuntimeError as error:
            step.capturable = False
            step.report.cuda_graphs = f"none: the step cannot be captured: {cause_of(error)}"
            graphs.clear()
