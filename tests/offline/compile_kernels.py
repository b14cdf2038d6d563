"""Compile kernels for a GPU that is not there: compile_kernels.py CASES_MODULE ... [CAPABILITY ...]

A `cases_*.py` file holds generators named `case_*(capability)`. Each calls real launchers on CPU tensors,
whose kernels are compiled and not run, and after each call yields a string that the last kernel's PTX must
contain, or None. Every kernel must fit shared memory and keep its innermost tensor-core loop free of spills,
and the grouped GEMMs must keep two stages in flight. Kernels with descriptors are also launched on a stand-in
driver, both by Triton and directly.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[2]))

import triton
from pretend import GPUS, compare_launches, pretend
from triton._C.libtriton import ir, nvidia, passes

PIPELINED = re.compile(r"_(gemm_kernel|wgrad_kernel|(scaled|fused)_\w+|shrink|gradient)")
compiled, checked = [], set()
_run = triton.runtime.JITFunction.run


def compile_only(kernel, *args, grid, warmup, **options):
    result = _run(kernel, *args, grid=grid, warmup=True, **options)
    if warmup:
        return result
    described = any(hasattr(arg, "block_shape") for arg in args)
    if kernel.is_gluon() or described or kernel.__name__ == "_gather":  # which has no descriptor
        arguments = *args, *map(options.get, kernel.arg_names[len(args) :])
        compare_launches(
            result, grid, arguments, lambda: _run(kernel, *args, grid=grid, warmup=False, **options)
        )
    compiled.append(result)


def dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)


def main_loop_spills(kernel):
    """Local-memory instructions inside the innermost loops that use the tensor cores."""
    code = [
        (int(at, 16), text)
        for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", dump(kernel, "-sass"))
    ]
    last_exit = max(at for at, text in code if "EXIT" in text)  # barrier retries jump back from beyond it
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), at) for at, text in code if at < last_exit]
    loops = [(int(jump[1], 16), at) for jump, at in jumps if jump and int(jump[1], 16) < at]
    loops = [(a, b) for a, b in loops if any(a <= at <= b and "MMA" in text for at, text in code)]
    inner = [(a, b) for a, b in loops if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in loops)]
    # On sm_120 each TMA load has a branch, for other blocks' memory, that passes a zero on the stack.
    local = [at for at, text in code if re.search(r"\b(LDL|STL)", text) and "STL.64 [R1], RZ" not in text]
    return sum(any(a <= at <= b for a, b in inner) for at in local)


def uneven_reductions(kernel):
    """Reductions whose lane bits have a gap, which Triton 3.6 compiles to the wrong shuffles."""
    code = kernel.asm["ttgir"]
    lanes = {
        name: json.loads(bases) for name, bases in re.findall(r"^(#\w+) = .*lane = (.*), warp", code, re.M)
    }
    reductions = re.findall(r'"tt.reduce".*?axis = (\d).*?\}\) : \(tensor<[^,]*, (#\w+)>', code, re.S)
    bits = [
        "".join("1" if lane[int(axis)] else "0" for lane in lanes.get(name, [])) for axis, name in reductions
    ]
    return [pattern for pattern in bits if "0" in pattern.strip("0")]


def stalls(kernel):
    """Where a GEMM's loop waits for all its copies, or for a tile that it has just asked for."""
    blocks = re.findall(r"^(?=( +)(?=\S)[^\n]*?scf\.(for|if) (.*?)^\1\})", kernel.asm["ttgir"], re.M | re.S)
    loops = [body for _, kind, body in blocks if kind == "for" and re.search(r"tt\.dot|tc_gen5_mma", body)]
    code = "".join(body for body in loops if not any(other in body for other in loops if other != body))
    for _, kind, body in blocks:  # a flattened loop holds its epilogue
        code = code.replace(body, "") if kind == "if" and "tt.store" in body else code
    carried = re.findall(r"%\w+", "".join(re.findall(r"scf\.yield.*", code)))
    loads = re.findall(r"(%\w+) = tt\.load .*: tensor<(\d+)x(\d+)x", code)
    waits = [name for name, rows, columns in loads if int(rows) * int(columns) > 1024 and name not in carried]
    return waits + re.findall(r"async_wait.*num = 0", code)


def first_buffers(kernel):
    """The types of what lies at the start of shared memory, by Triton's own allocator."""
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(kernel.asm["ttgir"])
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    manager = ir.pass_manager(context)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, 90, 87)
    manager.run(module, "allocate")
    return re.findall(r"allocation\.offset = 0 : i32.*", str(module))


def check_conventions(kernel):
    """What the inline PTX of `multicast.py` takes for granted. `pair_up` has checked the barriers' places."""
    ptx, sass = kernel.asm["ptx"], dump(kernel, "-sass")
    assert "BRA.U.ANY" not in sass, f"ptxas takes {kernel.name} for divergent"
    (ring,) = first_buffers(kernel)
    assert "memdesc<6x" in ring, f"{kernel.name} starts with {ring}"
    assert re.search(rf"\.b8 {kernel.name}_param_0\[128\]", ptx), "the first parameter is no descriptor"
    assert not re.search(r"%n?clusterid|reqnctapercluster", ptx), "blocks are not numbered one by one"
    written = re.findall(r"init_barrier %\w+, (\d+)", kernel.asm["ttgir"])
    assert re.findall(r"mbarrier\.init.*\], (\d+);", ptx) == written, "Triton changes the barriers' counts"
    assert [*map(int, written[4:10])] == [16, 16, 16, 16, 1, 1], "the ring's barriers are not the first"
    assert not re.search(r"\bbar(rier)?\.\w+\s+1[45]\b(?!, 256; mov)", ptx), "Triton uses the turns' barriers"


def check(kernel, capability):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
    shared = kernel.metadata.shared
    print(f"  {kernel.name}: {registers} registers, {stack} B stack, {shared} B shared", flush=True)
    assert shared <= GPUS[capability].shared_memory, f"{kernel.name} does not fit shared memory"
    assert not (triton.__version__.startswith("3.6") and uneven_reductions(kernel)), (
        f"{kernel.name} reduces wrongly"
    )
    if kernel.name == "_packed_gemm_kernel":  # short of registers, ptxas silently waits after every MMA
        sass = dump(kernel, "-sass")
        assert 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA"), f"{kernel.name} is serialised"
    if "tc_gen5_mma_scaled" in kernel.asm["ttgir"]:
        assert "tcgen05.cp" in kernel.asm["ptx"], f"{kernel.name} passes its scales through registers"
    if "multicast::cluster" in kernel.asm["ptx"]:
        check_conventions(kernel)
    assert stack == "0" or not main_loop_spills(kernel), f"{kernel.name} spills in its main loop"
    if PIPELINED.fullmatch(kernel.name) and capability != 90:  # Hopper's stages are chosen by measurement
        assert not stalls(kernel), f"{kernel.name} has no two stages in flight: {stalls(kernel)}"


def main(*arguments):
    modules = [importlib.import_module(name) for name in arguments if not name.isdigit()]
    cases = {
        f"{module.__name__}.{name}": case
        for module in modules
        for name, case in vars(module).items()
        if name.startswith("case_")
    }
    for capability in [int(each) for each in arguments if each.isdigit()] or GPUS:
        pretend(capability, compile_only)
        for name, case in cases.items():
            start = time.process_time()
            print(f"{name} for sm_{capability}, Triton {triton.__version__}", flush=True)
            for wanted in case(capability):
                assert compiled, f"{name} launched nothing"
                for kernel in dict.fromkeys(each for each in compiled if each not in checked):
                    check(kernel, capability)
                checked.update(compiled)
                assert wanted is None or wanted in compiled[-1].asm["ptx"], (
                    f"no {wanted} in {compiled[-1].name}"
                )
                compiled.clear()
            print(f"  {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
