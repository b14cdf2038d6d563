"""Makes Triton and the launchers believe in a GPU, for tensors that are on the CPU."""

import types

import triton
from triton.backends.compiler import GPUTarget

from moe_gg.runtime import target, triton_private
from moe_gg.runtime.target import Target

GPUS = {
    80: Target(80, 108, 163 * 1024),
    86: Target(86, 84, 99 * 1024),
    89: Target(89, 128, 99 * 1024),
    90: Target(90, 132, 227 * 1024),
    100: Target(100, 148, 227 * 1024),
    120: Target(120, 170, 99 * 1024),
}


def pretend(capability, run):
    """From now on launchers see this GPU, and `run` stands in for Triton's compiling and launching."""
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.runtime.JITFunction.run = run
    has_gluon = capability == 90 and triton_private.KNOWN_INTERNALS
    target._kernels_on = lambda device, gluon: GPUS[capability]._replace(gluon=gluon and has_gluon)
