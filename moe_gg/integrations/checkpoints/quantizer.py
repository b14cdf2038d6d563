"""Plug a `Reader` into transformers' `from_pretrained`, which keeps the files, devices and other weights."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import MergeModulelist, WeightConverter, WeightTransform
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_gg.integrations.checkpoints.checkpoint import Checkpoint
from moe_gg.integrations.checkpoints.layouts import DAMAGED, Layout, check_shape
from moe_gg.integrations.checkpoints.reader import Reader
from moe_gg.integrations.checkpoints.sources import Keys, conversions_to_save
from moe_gg.integrations.packed import storage
from moe_gg.integrations.packed.packing import Request
from moe_gg.integrations.packed.storage import InterfaceExperts
from moe_gg.integrations.swap.install import install
from moe_gg.integrations.swap.interface import unchecked_site
from moe_gg.integrations.swap.sites import Skip
from moe_gg.recipe import Recipe

OWN_METHOD = "moe_gg"
_MINUTES_ON_A_CPU = 2e9  # weights to quantise


@register_quantization_config(OWN_METHOD)
class LoadingConfig(QuantizationConfigMixin):
    """Tells the quantizer the checkpoint's layouts, and what is to become of its experts."""

    def __init__(self, layouts: Sequence[Layout], wanted: Request, skip: Skip) -> None:
        self.quant_method, self.layouts, self.wanted, self.skip = OWN_METHOD, layouts, wanted, skip

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": OWN_METHOD}

    @classmethod
    def from_dict(cls, *args: object, **kwargs: object) -> "LoadingConfig":
        raise ValueError(
            "this checkpoint's experts are packed by moe_gg. Load it with moe_gg.from_pretrained"
        )


class _Diversion(WeightConverter):
    """Takes keys from transformers' loader, which would cast their tensors, and calls `read` instead."""

    def __init__(self, targets: dict[str, str], read: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__(OWN_METHOD, OWN_METHOD, [MergeModulelist()])  # it must have an operation, never run
        self.targets, self.read = targets, read

    def __deepcopy__(self, memo: object) -> "_Diversion":
        return self  # the loader makes a copy for each key

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self.targets[key], OWN_METHOD) if key in self.targets else (key, None)

    def add_tensor(self, *args: object) -> None:
        """Drops the deferred read. The loader defers them all when it quantises while loading."""

    def convert(self, target: str, **_: object) -> dict[str, Tensor]:
        return self.read(target)


@register_quantizer(OWN_METHOD)
class Quantizer(HfQuantizer):
    """transformers calls these methods in this order. The loaded model keeps no trace of the quantizer."""

    def validate_environment(self, *, device_map: object = None, **_: object) -> None:
        self.device_map = device_map  # a name such as "auto" is followed by what it stands for

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str], **_: object
    ) -> None:
        self.model, self.checkpoint = model, Checkpoint(checkpoint_files, self.quantization_config.layouts)

    def update_weight_conversions(
        self, conversions: list[WeightTransform], *_: object
    ) -> list[WeightTransform]:
        request, keys = self.quantization_config, Keys(self.model, conversions)
        self.reader = reader = Reader(self.model, self.checkpoint, keys, request.wanted, request.skip)
        self.conversions = conversions
        for target in *reader.formats, *reader.tied:
            # Or transformers draws normals for the bytes.
            vars(reader.experts[target])["_is_hf_initialized"] = True
        self._warn_if_slow()
        targets = {keys.renamed(key): name for name, source in reader.sources.items() for key in source.keys}
        return [_Diversion(targets, lambda target: reader.read(target, self._device(target))), *conversions]

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """Return the bytes a weight takes, by which transformers places layers and reserves memory."""
        if (format := self.reader.formats.get(param_name)) is None:
            return param.element_size()
        shape = storage.oriented(self.reader.experts[param_name], param).shape
        return sum(map(math.prod, storage.shapes(format, shape))) / param.numel()

    def postprocess_model(self, model: PreTrainedModel, **_: object) -> None:
        self.remove_quantization_config(model)
        model._weight_conversions = conversions_to_save(model, self.conversions, self.checkpoint)
        reader = self.reader
        packed = {target: target for target in reader.formats}
        packed |= {target: source for target, source in reader.tied.items() if source in reader.formats}
        for name, loaded in model.state_dict().items():  # under a quantizer, 5.17 checks no shape
            if name in reader.like and name not in packed:
                check_shape(name, loaded.shape, reader.like[name].shape)
        for target, source in packed.items():
            if source not in reader.sources and not hasattr(reader.experts[source], "down_proj_scales"):
                raise ValueError(f"the checkpoint has nothing for {source}. {DAMAGED}")
            if target.endswith(".down_proj"):
                self._mark(reader.experts[target], source)

    def _mark(self, module: InterfaceExperts, down: str) -> None:
        """Make a module a packed one, with the weights of the module whose down weight has that key."""
        reader, holder = self.reader, self.reader.experts[down]
        targets = {name: down.removesuffix("down_proj") + name for name in storage.projections(module)}
        formats = {name: reader.formats[target] for name, target in targets.items()}
        for name, parameter in holder.named_parameters(recurse=False) if holder is not module else ():
            if parameter.dtype == torch.uint8:
                module.register_parameter(name, parameter)
        install(unchecked_site(module), Recipe.load("bf16"), "auto")
        storage.mark(module, formats, reader.like[down].dtype, self._device(down))
        if all((layouts := {name: reader.origin(target) for name, target in targets.items()}).values()):
            vars(module)["moe_gg_origin"] = layouts

    def _device(self, name: str) -> torch.device:
        return torch.device(get_device(self.device_map, name, valid_torch_device=True))

    def _warn_if_slow(self) -> None:
        count = sum(self.reader.like[name].numel() for name in self.reader.formats)
        on_cpu = self.quantization_config.wanted.format and self.device_map is None
        if on_cpu and count > _MINUTES_ON_A_CPU and torch.cuda.is_available():
            warnings.warn(
                f'quantising {count / 1e9:.0f} billion weights on the CPU is slow. Pass device_map="cuda"',
                stacklevel=2,
            )

    def is_serializable(self) -> bool:
        return True

    is_trainable = True
