"""Faults in the path that a swapped model takes, which `parity` must find."""

from moe_gg.integrations.swap import state as running


def _exchanged(w):
    return w[[1, 0, *range(2, len(w))]]


def _steeper(t):
    """The same values, with 1.5 times the gradient."""
    return t + 0.5 * (t - t.detach())


# From x, the router's weights, w_up and w_down, to the same.
FAULTS = {
    "exchanged_experts": lambda x, p, up, down: (x, p, _exchanged(up), _exchanged(down)),
    "weight_gradient": lambda x, p, up, down: (x, p, up, _steeper(down)),
    "input_gradient": lambda x, p, up, down: (_steeper(x), p, up, down),
    "router_gradient": lambda x, p, up, down: (x, _steeper(p), up, down),
}


def with_fault(monkeypatch, fault, down_proj=None):
    """In the layer that has this weight, or in all."""
    fused = running.moe_experts

    def faulty(x, ids, p, up, down, **options):
        if down_proj is None or down.data_ptr() == down_proj.data_ptr():
            x, p, up, down = FAULTS[fault](x, p, up, down)
        return fused(x, ids, p, up, down, **options)

    monkeypatch.setattr(running, "moe_experts", faulty)
