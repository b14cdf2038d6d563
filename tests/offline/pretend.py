"""Makes Triton and the launchers believe in a GPU, for tensors that are on the CPU."""

import types

import triton
from triton.backends.compiler import GPUTarget

from moe_gg import backends
from moe_gg.kernels import runtime

GPUS = {
    80: runtime.Gpu(80, 108, 163 * 1024),
    89: runtime.Gpu(89, 128, 99 * 1024),
    90: runtime.Gpu(90, 132, 227 * 1024),
    100: runtime.Gpu(100, 148, 227 * 1024),
    120: runtime.Gpu(120, 170, 99 * 1024),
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
    runtime._describe = lambda device: GPUS[capability]
    backends._triton_obstacle = lambda device, dtype: None
