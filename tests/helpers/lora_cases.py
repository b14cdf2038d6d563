"""The experts' inputs with LoRA factors among them, so that `cases.run` gives their gradients by name."""

from dataclasses import replace

import torch
from cases import assert_as_accurate, run, uneven

import moe_gg
from moe_gg import Format, LoRA, Quantized, reference

SCALES = {"up": 0.75, "down": -1.5, "": 2}


def as_peft_holds_it(b):
    """The same values, with the experts as the closest axis."""
    return b.permute(1, 2, 0).contiguous().permute(2, 0, 1)


def packed(w, kind):
    """Weights as a checkpoint might hold them. Those in int4 are random."""
    G, N, K = w.shape
    if kind.startswith("int4"):
        format = Format("int4", int(kind.split("_")[1]), kind.split("_")[2])
        scale = (0.5 + torch.rand(G, N, -(-K // format.span), device=w.device)) * w.float().std() / 4
        data = torch.randint(256, (G, N, K // 2), dtype=torch.uint8, device=w.device)
        return Quantized(data, scale.to(format.scale_dtype), None, format, (G, N, K))
    q = moe_gg.quantize(w, kind.removesuffix("_by_channel"))
    if kind.endswith("by_channel"):
        return replace(q, global_scale=q.global_scale[:, None] * (0.5 + torch.rand(G, N, device=w.device)))
    return q


def with_factors(inputs, rank, *, on=("up", "down"), dtype=torch.float32, size=0.5):
    """Each update is about `size` times its weight."""
    factors = {}
    for name in on:
        w = inputs[f"w_{name}".strip("_")]
        (E, N, K), options = w.shape, {"device": w.device, "dtype": dtype}
        factors[f"A{name}"] = uneven(E, rank, K, std=K**-0.5, **options)
        factors[f"B{name}"] = as_peft_holds_it(uneven(E, N, rank, std=size * rank**-0.5, **options))
    return inputs | factors


def taking_factors(function, **fixed):
    """`function`, with a LoRA's factors as arguments of their own."""

    def call(**arguments):
        for name, scale in SCALES.items():
            if f"A{name}" in arguments:
                factors = arguments.pop(f"A{name}"), arguments.pop(f"B{name}")
                arguments[f"lora_{name}".strip("_")] = LoRA(*factors, scale)
        return function(**arguments, **fixed)

    return call


def check_lora(name, inputs, backend, *, frozen=None, **options):
    """`moe_gg.<name>` against the loop. `frozen` weights, quantised or not, replace the inputs' own."""
    frozen, loop = frozen or {}, getattr(reference, name)
    inputs = {key: t for key, t in inputs.items() if key not in frozen}

    def looped(dtype):
        values = {
            k: (w if isinstance(w, torch.Tensor) else w.dequantize()).to(dtype) for k, w in frozen.items()
        }
        return taking_factors(loop, **values)

    ours = run(taking_factors(getattr(moe_gg, name), **frozen), inputs, backend=backend, **options)
    eager = run(looped(inputs["x"].dtype), inputs, **options)
    exact = run(looped(torch.float64), inputs, dtype=torch.float64, **options)
    assert_as_accurate(ours, eager, exact)
    return ours
