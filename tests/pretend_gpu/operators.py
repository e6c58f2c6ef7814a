"""Gives values to ATen's CUDA operators. Most get the CPU's kernel, and the others are written out here.

One that is written out allocates what the real one returns, and nothing else on the device.
"""

import contextlib
import ctypes
import enum
import math
import re
import warnings

import torch

from . import driver

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_WRITTEN_OUT = {}
_listeners = []
# These launch no kernel, or one whose values nobody needs.
_LEFT_ALONE = re.compile(
    r"empty.*|_?resize.*|set_|record_stream|is_set_to|_local_scalar_dense|view.*|as_strided.*|_reshape_alias"
    r"|unfold|_fused_sdp_choice|_efficientzerotensor|is_pinned|_pin_memory|_assert_async|.*_attention.*"
    r"|_?(use_)?(cudnn|miopen).*|_embedding_bag_backward"
)
# The host code of these reads from the device, or calls a library that is not pretended.
_WAITING = re.compile(
    r"nonzero|masked_select|_?unique.*|bincount|histc|repeat_interleave|equal|_ctc_loss.*"
    r"|_?linalg_(?!cross|vector_norm).*|_?cholesky.*|triangular_solve|geqrf|ormqr|_fft_.*"
    r"|_embedding_bag.*"  # whose two passes hand each other tensors that differ from the CPU's
)
_SPARSE = "_coalesce", "add.Tensor", "add_.Tensor", "mul.Tensor", "sparse_mask"  # these read from it too
_ALIGNMENT = 16  # bytes


class Route(enum.IntEnum):
    HOST_CODE_THEN_CPU = 0
    CPU_WITH_A_WAIT = 1


def install():
    values = ctypes.CDLL(f"{driver.FOLDER}/values.so")
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        for full_name in torch._C._dispatch_get_all_op_names():
            name, _, overload = full_name.partition(".")
            if (route := _route_of(full_name)) is not None:
                values.pretend_wrap(name.encode(), overload.encode(), route)
        for name, kernel in _WRITTEN_OUT.items():
            _library.impl(name, kernel, "CUDA", allow_override=True)
        for name in _SPARSE:
            _library.impl(name, _by_way_of_the_host(name), "SparseCUDA", allow_override=True)
    _switch_cudnn_off()


def _by_way_of_the_host(name):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")

    @torch._disable_dynamo
    def kernel(first, *rest, **options):
        result = op(*(x.cpu() if torch.is_tensor(x) else x for x in (first, *rest)), **options)
        return first.copy_(result.to(first.device)) if op._schema.is_mutable else result.to(first.device)

    return kernel


def _route_of(full_name):
    namespace, name, overload = re.fullmatch(r"(.*)::([^.]*)\.?(.*)", full_name).groups()
    if namespace != "aten" or name in _WRITTEN_OUT or _LEFT_ALONE.fullmatch(name):
        return None
    if full_name != "aten::copy_" and not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
        return None
    waits = _WAITING.fullmatch(name) and not torch._C._get_schema(f"aten::{name}", overload).is_mutable
    return Route.CPU_WITH_A_WAIT if waits else Route.HOST_CODE_THEN_CPU


def _switch_cudnn_off():
    switch = torch._C._set_cudnn_enabled
    torch._C._set_cudnn_enabled = lambda enabled: switch(False)
    switch(False)


@contextlib.contextmanager
def noting_calls():
    """Gives the names of the written-out operators that are called inside, in order."""
    _listeners.append(names := [])
    try:
        yield names
    finally:
        _listeners.pop()


def written_out(kernel):
    @torch._disable_dynamo
    def noted(*args, **kwargs):
        for names in _listeners:
            names.append(kernel.__name__)
        return kernel(*args, **kwargs)

    _WRITTEN_OUT[kernel.__name__] = noted
    return kernel


def computed(function, arguments, results):
    """`results`, which the stream will fill with `function(*arguments)`, in float32 or wider."""

    def aliases(values):
        return [driver.on_host(x) if torch.is_tensor(x) and x.is_cuda else x for x in values]

    def widened(x):
        return x.float() if torch.is_tensor(x) and x.dtype in (torch.float16, torch.bfloat16) else x

    def work():
        found = function(*map(widened, given))
        for place, value in zip(places, [found] if torch.is_tensor(found) else found):
            if place is not None:
                place.copy_(value.reshape(place.shape))

    driver.count("kernels")
    if not driver.skips_values():
        with driver.unobserved():
            given, places = aliases(arguments), aliases(results)
        driver.enqueue(work)
    return tuple(results)


# Convolutions, which keep a channels-last operand's layout, as cuDNN does


def _in_layout_of(operands, shape):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    wanted = formats.get(len(shape), torch.contiguous_format)
    is_wanted = any(torch._prims_common.suggest_memory_format(x) == wanted for x in operands)
    layout = wanted if is_wanted else torch.contiguous_format
    return torch.empty(shape, dtype=operands[0].dtype, device=operands[0].device, memory_format=layout)


@written_out
def convolution(x, w, bias, *settings):
    with driver.unobserved():
        shape = aten.convolution(x.to("meta"), w.to("meta"), None, *settings).shape
    return computed(aten.convolution, (x, w, bias, *settings), [_in_layout_of((x, w), shape)])[0]


@written_out
def convolution_backward(g, x, w, *settings):
    shapes = x.shape, w.shape, g.shape[1:2]
    results = [
        _in_layout_of((x, w), shape) if wanted else None for shape, wanted in zip(shapes, settings[-1])
    ]
    return computed(aten.convolution_backward, (g, x, w, *settings), results)


# Fused attention. Its dropout drops nothing


def _require_aligned(*operands, bias=None):
    """Torch pads the rows of a mask itself, but checks no address."""
    steps = [stride * x.element_size() for x in operands for stride in x.stride()[:-1]]
    addresses = [x.data_ptr() for x in (*operands, bias) if x is not None]
    assert not any(n % _ALIGNMENT for n in (*steps, *addresses)), "an operand of attention is not aligned"


def _attend(q, k, v, bias, causal, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ v


def _gradients(function, g, operands):
    """Of `function(*operands)`, for a kernel, inside which autograd is otherwise out of reach."""
    keys = torch._C.DispatchKey
    with torch._C._PreserveDispatchKeyGuard(), torch.enable_grad():
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        leaves = [x.detach().requires_grad_() for x in operands]
        return torch.autograd.grad(function(*leaves), leaves, g)


def _attention_gradients(g, q, k, v, bias, causal, scale):
    bias = q.new_zeros(()) if bias is None else bias
    return _gradients(lambda *operands: _attend(*operands, causal, scale), g, (q, k, v, bias))


def _with_heads_inside(x, width=None):
    batch, heads, length, own_width = x.shape
    return x.new_empty(batch, length, heads, width or own_width).transpose(1, 2)


def _attention(q, k, v, bias, causal, scale):
    """The result, each row's log of its sum, and the generator's seed and offset."""
    _require_aligned(q, k, v, bias=bias)
    (y,) = computed(_attend, (q, k, v, bias, causal, scale), [_with_heads_inside(q, v.shape[-1])])
    generator = [torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2)]
    return y, q.new_empty(q.shape[:3], dtype=torch.float32), *generator


@written_out
def _scaled_dot_product_efficient_attention(q, k, v, bias, keeps, dropout=0.0, causal=False, *, scale=None):
    y, sums, *generator = _attention(q, k, v, bias, causal, scale)
    rows = math.ceil(q.shape[2] / 32) * 32 if keeps else 0
    return y, sums.new_empty(*q.shape[:2], rows), *generator


@written_out
def _scaled_dot_product_efficient_attention_backward(
    g, q, k, v, bias, y, sums, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    results = [*map(_with_heads_inside, (q, k, v)), bias.new_empty(bias.shape) if wanted[3] else None]
    return computed(_attention_gradients, (g, q, k, v, bias, causal, scale), results)


@written_out
def _scaled_dot_product_flash_attention(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    y, sums, *generator = _attention(q, k, v, None, causal, scale)
    return y, sums, None, None, q.shape[2], k.shape[2], *generator, q.new_empty(0)


@written_out
def _scaled_dot_product_flash_attention_backward(g, q, k, v, *rest, scale=None):
    *_, causal, _, _ = rest
    results = list(map(_with_heads_inside, (q, k, v)))
    return computed(_attention_gradients, (g, q, k, v, None, causal, scale), results)


@written_out
def _scaled_dot_product_cudnn_attention(
    q, k, v, bias, keeps, dropout=0.0, causal=False, debug=False, *, scale=None
):
    y, sums, *generator = _attention(q, k, v, bias, causal, scale)
    return y, sums, None, None, q.shape[2], k.shape[2], *generator, None


@written_out
def _scaled_dot_product_cudnn_attention_backward(g, q, k, v, y, sums, seed, offset, bias, *rest, scale=None):
    results = list(map(_with_heads_inside, (q, k, v)))
    return computed(_attention_gradients, (g, q, k, v, bias, rest[-1], scale), results)


# Operators that the CPU lacks, or whose arguments mean something else there


def _rms_norm(x, shape, w, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    factor = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * factor * (1 if w is None else w), factor


@written_out
def _fused_rms_norm(x, shape, w, eps):
    rows = *x.shape[: -len(shape)], *[1] * len(shape)
    factor = x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))
    return computed(_rms_norm, (x, shape, w, eps), [x.new_empty(x.shape), factor])


@written_out
def _fused_rms_norm_backward(g, x, shape, factor, w, wanted):
    def gradients(g, x, factor, w):
        normalized, scaled = x * factor, g * (1 if w is None else w)
        along = (scaled * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
        return factor * (scaled - normalized * along), (g * normalized).sum_to_size(shape)

    results = [y.new_empty(y.shape) if is_wanted else None for y, is_wanted in zip((x, w), wanted)]
    return computed(gradients, (g, x, factor, w), results)


@written_out
def log_sigmoid_backward(g, x, unused):
    return computed(lambda g, x: g * (-x).sigmoid(), (g, x), [torch.empty_like(x)])[0]


@written_out
def _softmax_backward_data(g, y, axis, dtype):
    def gradient(g, y):
        return y * (g - (g * y).sum(axis, keepdim=True))

    return computed(gradient, (g, y), [y.new_empty(y.shape, dtype=dtype)])[0]


@written_out
def _log_softmax_backward_data(g, y, axis, dtype):
    def gradient(g, y):
        return g - y.exp() * g.sum(axis, keepdim=True)

    return computed(gradient, (g, y), [y.new_empty(y.shape, dtype=dtype)])[0]


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@written_out
def _thnn_fused_lstm_cell(from_input, from_state, c, input_bias=None, state_bias=None):
    def cell(from_input, from_state, c, input_bias, state_bias):
        i, f, g, o = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = f * c + i * g
        return o * c.tanh(), c, torch.cat([i, f, g, o], 1)

    results = [x.new_empty(x.shape) for x in (c, c, from_input)]
    return computed(cell, (from_input, from_state, c, input_bias, state_bias), results)


@written_out
def _thnn_fused_lstm_cell_backward_impl(of_h, of_c, old_c, c, gates, has_bias):
    def gradients(of_h, of_c, old_c, c, gates):
        i, f, g, o = gates.chunk(4, 1)
        of_h, squashed = 0 if of_h is None else of_h, c.tanh()
        of_c = of_h * o * (1 - squashed**2) + (0 if of_c is None else of_c)
        parts = of_c * g * i * (1 - i), of_c * old_c * f * (1 - f), of_c * i * (1 - g * g)
        of_gates = torch.cat([*parts, of_h * squashed * o * (1 - o)], 1)
        return of_gates, of_c * f, of_gates.sum(0)

    results = [torch.empty_like(gates), torch.empty_like(c), torch.empty_like(gates[0]) if has_bias else None]
    return computed(gradients, (of_h, of_c, old_c, c, gates), results)


@written_out
def _thnn_fused_gru_cell(from_input, from_state, h, input_bias=None, state_bias=None):
    def cell(from_input, from_state, h, input_bias, state_bias):
        input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
        state_r, state_z, state_n = _biased(from_state, state_bias).chunk(3, 1)
        r, z = (input_r + state_r).sigmoid(), (input_z + state_z).sigmoid()
        n = (input_n + r * state_n).tanh()
        return n + z * (h - n), torch.cat([r, z, n, h, state_n], 1)

    results = [h.new_empty(h.shape), h.new_empty(len(h), 5 * h.shape[1])]
    return computed(cell, (from_input, from_state, h, input_bias, state_bias), results)


@written_out
def _thnn_fused_gru_cell_backward(g, saved, has_bias):
    def gradients(g, saved):
        r, z, n, h, state_n = saved.chunk(5, 1)
        of_z, of_n = g * (h - n) * z * (1 - z), g * (1 - z) * (1 - n * n)
        of_r = of_n * state_n * r * (1 - r)
        of_input, of_state = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
        return of_input, of_state, g * z, of_input.sum(0), of_state.sum(0)

    rows, width = g.shape
    gates = [g.new_empty(rows, 3 * width) for _ in range(2)]
    biases = [g.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return computed(gradients, (g, saved), [*gates, g.new_empty(g.shape), *biases])
