"""Makes Triton and the launchers believe in a GPU, for tensors that are on the CPU.

CUDA's driver has a stand-in too, which runs nothing and keeps the bytes of each launch. Triton's own C code
is built against it, so a direct launch can be compared with an ordinary one.
"""

import ctypes
import functools
import inspect
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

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
    active = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache per device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(active)
    triton.runtime.JITFunction.run = run
    has_gluon = capability == 90 and triton_private.KNOWN_INTERNALS
    target._kernels_on = lambda device, gluon: GPUS[capability]._replace(gluon=gluon and has_gluon)


STREAM = 0x57
# A descriptor is a hash of what it encodes, and a launch is its configuration and its parameters.
SOURCE = """
#include <string.h>
#include "cuda.h"
int sizes[256];
long length;
char launch[1 << 14];
static void keep(const void *bytes, int n) { memcpy(launch + length, bytes, n); length += n; }
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
  keep(c, 7 * 4), keep(&c->hStream, 8), keep(&f, 8);
  for (int i = 0; i < c->numAttrs; i++) keep(&c->attrs[i].id, 4), keep(&c->attrs[i].value, 4);
  for (int i = 0; sizes[i]; i++) keep(parameters[i], sizes[i]);
  return 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *base, const cuuint64_t *shape,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave order,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{(cuuint64_t)base, 0, type, rank, order, swizzle, promotion, fill}};
  for (int i = 0; i < rank; i++) map->opaque[8 + i] = shape[i] * 8191 + box[i] + (i ? strides[i - 1] : 0);
  return 0;
}
CUresult cuDeviceGetAttribute(int *n, CUdevice_attribute a, CUdevice d) { *n = 227 * 1024; return 0; }
CUresult cuFuncGetAttribute(int *n, CUfunction_attribute a, CUfunction f) { *n = 1024; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { *f = (void *)name; return 0; }
CUresult cuModuleLoadData(CUmodule *m, const void *image) { *m = (void *)image; return 0; }
CUresult cuPointerGetAttribute(void *to, CUpointer_attribute a, CUdeviceptr p) { return !memcpy(to, &p, 8); }
CUresult cuCtxGetCurrent(CUcontext *c) { *c = (void *)1; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
"""
IDLE = """cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain
cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString cuModuleUnload cuStreamIsCapturing"""


@functools.cache
def _library():
    """Once it is loaded, whatever asks for libcuda.so.1 gets it."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "a.c").write_text(SOURCE)
    Path(folder.name, "b.c").write_text("".join(f"int {name}() {{ return 0; }}" for name in IDLE.split()))
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{driver.include_dirs[0]}"
    subprocess.run(["cc", *flags, "a.c", "b.c", "-o", "libcuda.so.1"], cwd=folder.name, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    return ctypes.CDLL(f"{folder.name}/libcuda.so.1"), folder


def _bytes_of(compiled, launch):
    library = _library()[0]
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?_param_\d+(?:\[(\d+)\])?", compiled.asm["ptx"])
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    (ctypes.c_int * 256).in_dll(library, "sizes")[: len(sizes) + 1] = *sizes, 0
    length = ctypes.c_long.in_dll(library, "length")
    length.value = 0
    launch()
    assert length.value >= 44 + sum(sizes) > 44
    return bytes((ctypes.c_char * length.value).in_dll(library, "launch"))


def _as_cached(value):
    if isinstance(value, tuple):
        return tuple(map(_as_cached, value))
    if isinstance(getattr(value, "base", None), torch.Tensor):
        return triton_private.changed_descriptor(value, base=SimpleNamespace(data_ptr=value.base.data_ptr))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def compare_launches(compiled, grid, arguments, ordinary):
    """`ordinary` has Triton launch the kernel."""
    if torch.cuda.is_available():  # torch has loaded the real driver
        return
    _library()
    active = triton.runtime.driver.active
    active.utils, active.launcher_cls = driver.CudaUtils(), driver.CudaLauncher
    active.get_current_stream = lambda device: STREAM
    tritons = _bytes_of(compiled, ordinary)
    direct = triton_private.binder(compiled)(grid, STREAM, _as_cached(arguments))
    assert inspect.isbuiltin(direct.func), f"{compiled.name} is launched through Python"
    assert _bytes_of(compiled, direct) == tritons, f"{compiled.name} is launched with other bytes"
    if "multicast::cluster" in compiled.asm["ptx"]:
        cluster = struct.pack("ii", 4, 2)  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        assert tritons[:4] == struct.pack("i", 2 * grid[0]) and tritons[44:52] == cluster
