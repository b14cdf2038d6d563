"""Write an adapter and its base for vLLM and SGLang. Only a call imports transformers and peft."""

import shlex
import tempfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from moe_gg.integrations.checkpoints.adapters import CONFIG, Adapter
from moe_gg.integrations.checkpoints.loading import require_transformers
from moe_gg.integrations.packed.packing import Request
from moe_gg.runtime.releases import internals_of

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# For these families vLLM expects peft's stacks, which SGLang cannot read, unless it gets a flag.
_STACKS_IN_VLLM = ("gpt_oss", "gemma4", "qwen3_5", "qwen3_vl_moe", "qwen3_omni_moe")


@dataclass(frozen=True)
class ExportReport:
    """What to serve. `kept` is the share of a merged update that is left in the experts after rounding."""

    model: str
    adapter: str | None
    kept: float | None
    decoded: bool  # whether the base's experts are written as floats, since no server reads them packed
    commands: list[str]

    def __str__(self) -> str:
        kept = [] if self.kept is None else [f"The merged experts keep {self.kept:.1%} of the update."]
        decoded = ["No server reads these packed experts, so the base holds them decoded."] * self.decoded
        return "\n".join([*kept, *decoded, "To serve it:", *(f"  {each}" for each in self.commands)])


def export(
    adapter: str | PathLike[str], out: str | PathLike[str], *, merge: bool = False, experts: str | None = None
) -> ExportReport:
    """Write what a server needs to run a peft adapter to the new folder `out`, and print how to serve it.

    `out/adapter` gets the LoRA factors, for each expert apart. `out/base` gets the packed weights that they
    were trained on, if moe_gg made those. With `merge`, `out` is one checkpoint instead, whose experts are
    floats, or packed in the format `experts`. One weight is held at a time, on a GPU if there is one.
    """
    wanted, out = Request.load(experts), Path(out).absolute()
    if experts and not merge:
        raise ValueError("experts needs merge: an adapter is right only on the base that it was trained on")
    if out.exists() or out.is_symlink():
        raise FileExistsError(f"{out} exists already. Name a new folder")
    require_transformers("export")
    if (found := Adapter.find(adapter, {})) is None:
        raise ValueError(f"{adapter} is no adapter's folder: it has no {CONFIG}")
    import peft  # noqa: F401

    with internals_of("transformers", "export an adapter"):
        from moe_gg.integrations.export.base import Base
        from moe_gg.integrations.export.factors import Factors
        from moe_gg.integrations.export.output import Output

    base = Base(found)
    factors = Factors(found, base)
    output = Output(base, factors if merge else None, wanted.format)
    model = str(out) if merge else str(out / "base") if base.is_ours else base.name
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=out.parent) as scratch:
        staged = Path(scratch, out.name)
        if merge:
            output.write(staged)
        else:
            rank = factors.write(staged / "adapter", model)
            if base.is_ours:
                output.write(staged / "base")
        staged.rename(out)
    vllm, sglang = ["vllm", "serve", model], ["python", "-m", "sglang.launch_server", "--model-path", model]
    if not merge:
        vllm += ["--enable-lora", "--lora-modules", f"tuned={out / 'adapter'}", "--max-lora-rank"]
        vllm += [str(next((each for each in _VLLM_RANKS if each >= rank), rank))]
        vllm += ["--enable-mixed-moe-lora-format"] * base.model.config.model_type.startswith(_STACKS_IN_VLLM)
        sglang += ["--enable-lora", "--lora-paths", f"tuned={out / 'adapter'}"]
        if not base.is_ours and (found.weights.parent / "tokenizer_config.json").exists():
            vllm += ["--tokenizer", str(out / "adapter")]
            sglang += ["--tokenizer-path", str(out / "adapter")]
    served, commands = None if merge else str(out / "adapter"), [shlex.join(vllm), shlex.join(sglang)]
    kept = output.along / output.square if output.square else None
    print(report := ExportReport(model, served, kept, output.decoded, commands))
    return report
