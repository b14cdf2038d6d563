"""Find a model's MoE layers, swapped or not: each is the smallest module with experts and a router."""

from dataclasses import dataclass, field

from torch import nn

from moe_gg.integrations.swap.families import find_site
from moe_gg.integrations.swap.interface import on_interface
from moe_gg.integrations.swap.sites import stored, whole_shape
from moe_gg.layers.modules import check_model, unwrapped
from moe_gg.layers.moe import SharedExpert
from moe_gg.layers.router.module import Router


@dataclass
class Block:
    """One MoE layer. `stacks` hold the experts' weights, and are empty if `module` is moe_gg's router."""

    name: str
    module: nn.Module
    num_experts: int
    stacks: list[nn.Module] = field(default_factory=list)


def _stacks(model: nn.Module) -> dict[nn.Module, int]:
    """Find the modules that hold routed experts, and count their experts."""
    stacks = {}
    for module in model.modules():
        owner: nn.Module
        if on_interface(module):  # its site would cost a probe
            owner, weight = module, stored(module, "down_proj")
        elif not isinstance(module, SharedExpert) and (site := find_site(module)) is not None:
            owner, weight = site.owner, site.weight
        else:
            continue
        stated = (vars(owner).get(name) for name in ("num_experts", "moe_num_experts"))
        stacks[owner] = next(filter(None, stated), (whole_shape(weight) or [0])[0])
    return stacks


def _may_route(module: nn.Module, stacks: dict[nn.Module, int]) -> bool:
    """Say whether a module holds parameters beside those of experts and their adapters."""
    if unwrapped(module) is not module:
        return False
    others = (child for child in module.children() if stacks.keys().isdisjoint(child.modules()))
    return bool([*module.parameters(recurse=False), *(p for child in others for p in child.parameters())])


def find_blocks(model: nn.Module) -> list[Block]:
    """List the model's MoE layers in the order of `model.modules()`."""
    check_model(model)
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    parents = {child: parent for parent in names for child in parent.children()}
    blocks: dict[nn.Module, Block] = {
        each: Block(name.removesuffix(".router"), each, each.num_experts)
        for each, name in names.items()
        if isinstance(each, Router)
    }
    stacks, foreign = _stacks(model), dict[nn.Module, Block]()
    for stack, count in stacks.items():
        entry = stack
        while entry in parents and not _may_route(parents[entry], stacks):
            entry = parents[entry]
        if entry not in parents:
            raise ValueError(f"found no router for the experts {names[stack]}; pass the module that has both")
        block = parents[entry]
        if not any(isinstance(unwrapped(each), Router) for each in block.children()):
            foreign.setdefault(block, Block(names[block], block, count)).stacks.append(stack)
    if not (blocks := blocks | foreign):
        raise ValueError(
            f"{type(model).__name__} has no moe_gg.MoE, and no experts that swap would recognise"
        )
    return [blocks[module] for module in names if module in blocks]
