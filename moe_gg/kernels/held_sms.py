"""For the benchmark: a kernel that stays on some SMs, as a collective does while it waits for a peer."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_gg.runtime import tl, triton
from moe_gg.runtime.launch import launch

_GRACE_SECONDS = 5


@triton.jit
def _nanoseconds_after_a_nap():
    """Sleeps, to leave the memory system to the kernels that are being timed, and then reads the clock."""
    return tl.inline_asm_elementwise(
        "nanosleep.u32 20000; mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1
    )


@triton.jit(do_not_specialize=["milliseconds"])
def _hold(flags_ptr, milliseconds):
    """Spins until flag 0 is set. A block that runs out of time first sets flag 1."""
    deadline = _nanoseconds_after_a_nap() + milliseconds.to(tl.int64) * 1_000_000
    released = tl.load(flags_ptr, volatile=True)
    while (released == 0) & (_nanoseconds_after_a_nap() < deadline):
        released = tl.load(flags_ptr, volatile=True)
    tl.store(flags_ptr + 1, 1, released == 0)


def hold(flags: Tensor, sms: int, seconds: float) -> None:
    """A block of 32 warps leaves no room for one of our GEMMs on its SM."""
    launch(_hold, (sms,), flags.device, flags, int(1e3 * seconds), num_warps=32)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Makes a high-priority stream. One of equal priority may share a hardware queue with the timed work."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def holding(sms: int, device: torch.device, seconds: float) -> Iterator[None]:
    """Holds SMs for about `seconds` of work, which must not wait for the device, as loading a kernel may."""
    flags = torch.empty(2, dtype=torch.int32, device=device).fill_(0)  # which loads the kernel of `fill_`
    torch.cuda.synchronize(device)  # on an idle GPU, each block gets an SM of its own
    with torch.cuda.stream(_stream(device)):
        hold(flags, sms, 2 * seconds + _GRACE_SECONDS)
    try:
        yield
    finally:
        flags[:1].fill_(1)
        torch.cuda.synchronize(device)
    if flags[1]:
        raise TimeoutError(f"the kernel that holds {sms} SMs timed out before the steps beside it ended")
