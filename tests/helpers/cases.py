"""Inputs for the experts, and the accuracy check that most tests share."""

import torch
from support import relative_error

import moe_gg
from moe_gg import Activation, reference

GPT_OSS = Activation("silu", limit=1.5, alpha=1.702, offset=1.0, interleaved=True)


def uneven(*shape, device, dtype, std=1.0):
    """Gaussian values whose size differs from one expert, or row, to the next."""
    sizes = 0.5 + torch.rand(shape[0], *[1] * (len(shape) - 1))
    return (torch.randn(shape) * sizes * std).to(device, dtype)


def experts_inputs(device, dtype, *, T=150, D=64, F=48, E=4, K=2, gated=True, bias=False, ids=None):
    options, H = {"device": device, "dtype": dtype}, F * (1 + gated)
    ids = torch.rand(T, E).topk(K).indices if ids is None else torch.as_tensor(ids)
    inputs = {
        "x": uneven(len(ids), D, **options),
        "expert_ids": ids.to(device),
        "expert_weights": (0.1 + torch.rand(ids.shape)).to(**options),
        "w_up": uneven(E, H, D, std=D**-0.5, **options),
        "w_down": uneven(E, D, F, std=F**-0.5, **options),
    }
    if bias:
        inputs |= {"b_up": uneven(E, H, std=0.5, **options), "b_down": uneven(E, D, std=0.5, **options)}
    return inputs


def run(function, inputs, d_out=None, dtype=None, **options):
    """The output and every floating input's gradient, by name. `dtype` converts those inputs first."""
    leaves = {
        k: t.detach().to(dtype or t.dtype).requires_grad_()
        for k, t in inputs.items()
        if t.is_floating_point()
    }
    out = function(**inputs | leaves, **options)
    if d_out is None:
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out.to(out))
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def assert_as_accurate(ours, eager, exact):
    """At most twice the eager loop's error against fp64, and no single expert far behind."""
    for name, want in exact.items():
        assert ours[name].dtype == eager[name].dtype, name
        # Sums of a few terms can be nearly exact by luck, so one rounding is always allowed.
        floor = torch.finfo(ours[name].dtype).eps * (4 if ours[name].element_size() > 2 else 0.5)
        error, allowed = relative_error(ours[name], want), max(2 * relative_error(eager[name], want), floor)
        assert error <= allowed, f"{name}: error {error:.2e}, allowed {allowed:.2e}"
        if want.ndim == 3:
            for expert, (a, b, c) in enumerate(zip(ours[name], eager[name], want, strict=True)):
                assert relative_error(a, c) <= max(4 * relative_error(b, c), 2 * allowed), f"{name}[{expert}]"


def check(name, inputs, backend, d_out=None, **options):
    """`moe_gg.<name>` against `reference.<name>`. Returns our results."""
    ours = run(getattr(moe_gg, name), inputs, d_out, backend=backend, **options)
    loop = getattr(reference, name)
    assert_as_accurate(
        ours, run(loop, inputs, d_out, **options), run(loop, inputs, d_out, torch.float64, **options)
    )
    return ours
