"""The static, dynamic and jagged operators against their loops."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ops import opcheck
from support import relative_error
from unasserted import drop_assertions

import moe_gg
from moe_gg import batched_dense_vec_jagged_2d_mul as jagged
from moe_gg import grouped_gemm_dynamic as dynamic
from moe_gg import grouped_gemm_static as static
from moe_gg import reference
from moe_gg.layers import operators

NAN = float("nan")
# One rounding of the result to the dtype; in fp32, the order of a sum too.
ALLOWED = {torch.bfloat16: 2**-8, torch.float16: 2**-10, torch.float32: 2e-5}
DTYPES = st.sampled_from(list(ALLOWED))
INDICES = st.sampled_from([torch.int32, torch.int64])
LAYOUTS = st.sampled_from(["dense", "transposed", "sliced", "strided"])
SIZES = st.sampled_from([0, 1, 7, 16, 40, 129])
quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def random(shape, dtype, device, layout="dense"):
    """A view of memory whose other elements are NaN."""
    *outer, rows, columns = shape
    if layout == "transposed":
        return random((*outer, columns, rows), dtype, device).mT
    step, margin = {"dense": (1, 0), "sliced": (1, 3), "strided": (2, 0)}[layout]
    whole = torch.full((*outer, rows + margin, step * columns + margin), NAN, dtype=dtype, device=device)
    return whole[..., margin:, margin::step].copy_(torch.randn(shape))


def results(function, inputs, douts):
    inputs = [t.detach().requires_grad_() for t in inputs]
    outs = function(*inputs)
    outs = outs if isinstance(outs, list) else [outs]
    douts = [dout.to(out.dtype) for dout, out in zip(douts, outs, strict=True)]
    return [*outs, *torch.autograd.grad(outs, inputs, douts)]


def assert_matches(function, looped, inputs, douts):
    want = results(looped, [t.double() for t in inputs], douts)
    for index, (ours, theirs) in enumerate(zip(results(function, inputs, douts), want, strict=True)):
        assert ours.dtype == inputs[0].dtype
        assert relative_error(ours, theirs) <= ALLOWED[ours.dtype], index


def flat(function, **options):
    return lambda *tensors: function(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :], **options)


def unchecked(monkeypatch):
    """Counts and offsets go to the kernels unread, as on a GPU before an assertion fires."""
    drop_assertions(monkeypatch)
    monkeypatch.setattr(operators, "is_readable", lambda indices: False)


@pytest.mark.slow_except("torch")
@quick
@given(st.lists(st.tuples(SIZES, SIZES, SIZES), min_size=1, max_size=4), DTYPES, LAYOUTS, LAYOUTS)
@example([(136, 264, 72), (8, 16, 200), (0, 8, 8), (16, 8, 0)], torch.bfloat16, "dense", "dense")
@example([(0, 3, 5)], torch.float32, "dense", "dense")
def test_static(device, backend, shapes, dtype, x_layout, w_layout):
    xs = [random((m, k), dtype, device, x_layout) for m, _, k in shapes]
    ws = [random((n, k), dtype, device, w_layout) for _, n, k in shapes]
    dys = [random((m, n), dtype, device, w_layout) for m, n, _ in shapes]
    assert_matches(flat(static, backend=backend), flat(reference.grouped_gemm_static), xs + ws, dys)


@quick
@given(st.lists(st.floats(0, 1), min_size=1, max_size=4), SIZES, SIZES, SIZES, DTYPES, INDICES, LAYOUTS)
@example([1, 0, 0.5, 0.99], 129, 40, 72, torch.bfloat16, torch.int64, "dense")
@example([0.3, 0], 40, 7, 129, torch.float16, torch.int32, "sliced")
def test_dynamic(device, backend, shares, M, N, K, dtype, index_dtype, layout):
    valid_rows = torch.tensor([round(share * M) for share in shares], dtype=index_dtype, device=device)
    x, w, dy = (random((len(shares), *shape), dtype, device, layout) for shape in [(M, K), (N, K), (M, N)])
    for g, count in enumerate(valid_rows.tolist()):
        x[g, count:], dy[g, count:] = NAN, NAN
    ours = partial(dynamic, valid_rows=valid_rows, backend=backend)
    assert_matches(ours, partial(reference.grouped_gemm_dynamic, valid_rows=valid_rows), [x, w], [dy])


@quick
@given(
    st.lists(SIZES, min_size=1, max_size=4),
    SIZES,
    st.integers(1, 3),
    SIZES.filter(bool),
    DTYPES,
    INDICES,
    LAYOUTS,
)
@example([70, 0, 3, 40], 40, 2, 136, torch.bfloat16, torch.int64, "dense")
@example([0, 0], 5, 1, 4, torch.float32, torch.int32, "dense")
def test_jagged(device, backend, lengths, max_length, heads, width, dtype, index_dtype, layout):
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=index_dtype)
    v = random((len(lengths) * heads, max_length), dtype, device, layout)
    a = random((sum(lengths) + 2, heads * width), dtype, device, layout)
    a[-2:] = NAN
    for b, (start, length) in enumerate(zip(offsets.tolist(), lengths, strict=False)):
        v[b * heads : (b + 1) * heads, length:], a[start + max_length : start + length] = NAN, NAN
    ours = partial(jagged, offsets=offsets, backend=backend)
    looped = partial(reference.batched_dense_vec_jagged_2d_mul, offsets=offsets)
    assert_matches(ours, looped, [v, a], [random((len(v), width), dtype, device, layout)])


def small_case(name, device, dtype=torch.float32, **options):
    """The operator, its loop, their two float inputs, and the indices that both close over."""
    if name == "static":
        inputs = [random(shape, dtype, device) for shape in [(5, 8), (9, 3), (4, 8), (6, 3)]]
        ours, looped = flat(static, **options), flat(reference.grouped_gemm_static)
        return lambda *t: torch.block_diag(*ours(*t)), lambda *t: torch.block_diag(*looped(*t)), inputs, None
    ours, looped, shapes, indices = {
        "dynamic": (dynamic, reference.grouped_gemm_dynamic, [(3, 9, 8), (3, 16, 8)], [4, 0, 9]),
        "jagged": (jagged, reference.batched_dense_vec_jagged_2d_mul, [(6, 4), (9, 10)], [0, 6, 6, 8]),
    }[name]
    indices = torch.tensor(indices, device=device)
    inputs = [random(shape, dtype, device) for shape in shapes]
    return lambda *t: ours(*t, indices, **options), lambda *t: looped(*t, indices), inputs, indices


each_operator = pytest.mark.parametrize("name", ["static", "dynamic", "jagged"])


@each_operator
def test_every_result_is_written_and_a_stride_0_gradient_works(name, device, backend, dirty_memory):
    ours, looped, inputs, _ = small_case(name, device, backend=backend)
    assert_matches(ours, looped, inputs, [torch.ones((), device=device).expand(looped(*inputs).shape)])


@each_operator
@pytest.mark.parametrize("trained", [0, -1])
def test_one_input_trains_and_the_rest_are_frozen(name, trained, device, backend):
    ours, looped, inputs, _ = small_case(name, device, backend=backend)
    leaf = inputs[trained].requires_grad_()
    got, want = (torch.autograd.grad(f(*inputs).square().sum(), leaf)[0] for f in (ours, looped))
    assert relative_error(got, want) < 1e-5


@each_operator
def test_autocast(name, device, backend):
    ours, looped, inputs, _ = small_case(name, device, backend=backend)
    inputs = [inputs[0].requires_grad_(), *(t.bfloat16() for t in inputs[1:])]
    with torch.autocast(device, torch.bfloat16):
        out = ours(*inputs)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, looped(*(t.double() for t in inputs))) < 2**-7
    assert torch.autograd.grad(out.sum(), inputs[0])[0].dtype == torch.float32


@each_operator
def test_traces_with_no_graph_break(name, device, backend):
    torch.compiler.reset()
    ours, looped, inputs, _ = small_case(name, device, backend=backend)
    traced = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_matches(traced, looped, inputs, [torch.randn_like(looped(*inputs))])


def test_static_takes_one_tensor_twice(device, backend):
    def twice(function):
        return lambda x, w: function([x, x], [w, w[:2]])

    inputs = [random(shape, torch.float32, device) for shape in [(5, 8), (4, 8)]]
    dys = [random((5, n), torch.float32, device) for n in (4, 2)]
    ours = twice(partial(static, backend=backend))
    for function in ours, torch.compile(ours, fullgraph=True, backend="aot_eager"):
        assert_matches(function, twice(reference.grouped_gemm_static), inputs, dys)


@pytest.mark.slow
@each_operator
def test_inductor_backend(name, device):
    ours, looped, inputs, _ = small_case(name, device, backend="inductor")
    assert_matches(ours, looped, inputs, [torch.randn_like(looped(*inputs))])


@pytest.mark.parametrize("name", ["static", "dynamic", "jagged"])
def test_opcheck(name, device):
    *_, inputs, indices = small_case(name, device)
    leaves = [t.requires_grad_(i > 0 or name != "static") for i, t in enumerate(inputs)]
    arguments = (leaves[:2], leaves[2:]) if name == "static" else (*leaves, indices)
    function = {"static": static, "dynamic": moe_gg.grouped_gemm_dynamic}.get(
        name, moe_gg.batched_dense_vec_jagged_2d_mul
    )
    assert len(opcheck(lambda: function(*arguments, backend="triton"), differentiable=True)) == 1


def test_nothing_to_multiply(device, backend):
    assert static([], [], backend=backend) == []
    x, none = torch.ones(0, 4, 8, device=device), torch.zeros(0, dtype=torch.int32, device=device)
    assert dynamic(x, x, none, backend=backend).shape == (0, 4, 4)
    v, a = torch.ones(0, 3, device=device), torch.ones(2, 8, device=device, requires_grad=True)
    jagged(v, a, none.new_zeros(1), backend=backend).sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a))


def test_bad_counts_are_clamped(device, backend, monkeypatch):
    unchecked(monkeypatch)
    x, w = (random((3, rows, 8), torch.float32, device, "sliced") for rows in (5, 16))
    ours = partial(dynamic, valid_rows=torch.tensor([-3, 2**40, 6], device=device), backend=backend)
    looped = partial(reference.grouped_gemm_dynamic, valid_rows=torch.tensor([0, 5, 5]))
    assert_matches(ours, looped, [x, w], [torch.randn(3, 5, 16, device=device)])


@pytest.mark.parametrize("bad", [[-4, 2, 5, 2**40], [0, 7, 3, 9], [9, 6, 3, -(2**62)], [2, 4, 4, 6]])
def test_bad_offsets_stay_inside_the_buffers(bad, device, backend, monkeypatch):
    unchecked(monkeypatch)
    v = random((3, 4), torch.float32, device, "sliced")
    a = torch.full((29, 6), NAN, device=device)[10:19].normal_()
    offsets, dout = torch.tensor(bad, device=device), torch.randn(3, 6, device=device)
    ours = partial(jagged, offsets=offsets, backend=backend)
    looped = partial(reference.batched_dense_vec_jagged_2d_mul, offsets=offsets.clamp(0, 9))
    assert relative_error(ours(v, a), looped(v, a)) < 1e-5
    assert all(result.isfinite().all() for result in results(ours, [v, a], [dout]))
    if bad == sorted(bad):
        assert_matches(ours, looped, [v, a], [dout])


def ones(*shape, **options):
    return torch.ones(shape, **options)


def ints(*values):
    return torch.tensor(values)


X, W, V, A = ones(2, 4, 8), ones(2, 3, 8), ones(4, 5), ones(7, 6)
MALFORMED = [
    (static, (X, [W[0]]), TypeError, "xs must be a list"),
    (static, ([X[0]], []), ValueError, "xs and ws must be equally long"),
    (static, ([X[0], X[1]], [W[0], W[1].T]), ValueError, r"xs\[1\].*ws\[1\].*differ in K"),
    (static, ([X[0]], [W]), ValueError, r"ws\[0\] must have 2 dimensions"),
    (static, ([X[0], None], [W[0], W[1]]), TypeError, r"xs\[1\] must be a"),
    (static, ([X[0]], [W[0].half()]), TypeError, r"ws\[0\] is torch.float16"),
    (static, ([X[0]], [W[0].to("meta")]), ValueError, r"ws\[0\] is on meta"),
    (dynamic, (X, W.mT, ints(1, 1)), ValueError, "differ in G or K"),
    (dynamic, (X.int(), W, ints(1, 1)), TypeError, "x must be a"),
    (dynamic, (X, W, [1, 1]), TypeError, "valid_rows must be an int32"),
    (dynamic, (X.numpy(), W, ints(1, 1)), TypeError, "x must be a.*got ndarray"),
    (dynamic, (X, W, ints(1, 1).numpy()), TypeError, "valid_rows must be.*got ndarray"),
    (dynamic, (X, W, ints(1)), ValueError, "valid_rows has 1 counts"),
    (dynamic, (X, W, ints(1, 5)), ValueError, "valid_rows must be counts from 0 to 4"),
    (dynamic, (X, W, ints(1, 1).to("meta")), ValueError, "valid_rows is on meta"),
    (jagged, (V, A, ints(0, 1, 2, 3)), ValueError, "v must have B"),
    (jagged, (V, A, ints(0)[:0]), ValueError, "v must have B"),
    (jagged, (V, A, ints(0, 7)), ValueError, "a has 6 columns"),
    (jagged, (V, A, ints(0, 2, 7)[None]), ValueError, "offsets must have one dimension"),
    *((jagged, (V, A, ints(*o)), ValueError, "offsets must rise") for o in [(2, 4, 7), (0, 4, 3), (0, 4, 8)]),
]


@pytest.mark.parametrize("function, arguments, error, message", MALFORMED)
def test_malformed_arguments_are_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


@pytest.mark.gpu
@each_operator
def test_a_cuda_graph_follows_new_data_and_counts(name):
    ours, looped, inputs, indices = small_case(name, "cuda")
    douts = [torch.randn_like(looped(*inputs))]
    results(ours, inputs, douts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(ours, inputs, douts)
    results(ours, [t.clone() for t in inputs], douts)  # must not disturb what the graph reads
    for tensor in inputs:
        tensor.normal_()
    if indices is not None:
        indices.copy_(torch.tensor({"dynamic": [0, 7, 2], "jagged": [0, 1, 4, 9]}[name]))
    graph.replay()
    for got, want in zip(captured, results(looped, inputs, douts), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.gpu
def test_strides_past_int32():
    rows = torch.empty(3, 2**30, dtype=torch.bfloat16, device="cuda")[:, :64].normal_()
    w, dense = torch.randn(3, 64, dtype=torch.bfloat16, device="cuda"), rows.contiguous()
    assert torch.equal(static([rows], [w])[0], static([dense], [w])[0])
    offsets, dout = torch.tensor([0, 3], device="cuda"), w[:1]
    got, want = (results(partial(jagged, offsets=offsets), [w[:1, :3], a], [dout]) for a in (rows, dense))
    assert all(map(torch.equal, got, want))
