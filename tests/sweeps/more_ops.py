"""Calls that models make and OpInfo lacks."""

import functools
import operator

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


def _op(name, function, *shapes):
    def samples(op, device, dtype, requires_grad, **_):
        yield SampleInput(*(torch.randn(shape, device=device, dtype=dtype) for shape in shapes))

    return OpInfo(name, op=function, dtypes=floating_types(), sample_inputs_func=samples, supports_out=False)


def _layer(function, gates):
    def run(x, state, *weights):
        state = [state, state] if gates == 4 else state
        return function(x, state, list(weights), True, 1, 0.0, False, False, False)

    return run, (3, 2, 4), (1, 2, 4), *_weights(gates)


def _cell(function, gates):
    def run(x, state, *weights):
        return function(x, [state, state] if gates == 4 else state, *weights)

    return run, (2, 4), (2, 4), *_weights(gates)


def _weights(gates):
    return (4 * gates, 4), (4 * gates, 4), (4 * gates,), (4 * gates,)


def _integers(x, *values, dtype=torch.int64):
    return torch.tensor(values, device=x.device, dtype=dtype)


def _assign(index, x, values):
    operator.setitem(x, index(x), values)
    return x


def _observe_and_quantise(x):
    on, (low, high, scale) = _integers(x, 1), torch.tensor([[-3.0], [3], [1]], device=x.device)
    zero = _integers(x, 0, dtype=torch.int32)
    return torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, scale, zero, 0.01, 0, 255, 0)


def _quantise_channels(x, scale):
    zero = _integers(x, 0, 0, 0, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x, scale.abs().ceil() / 8, zero, 0, -128, 127)


def _causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, causal_lower_right(3, 4))


_RECURRENT = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
MORE_OPS = [
    *(_op(name, *_layer(getattr(torch, name), gates)) for name, gates in _RECURRENT.items()),
    *(_op(f"{name}_cell", *_cell(getattr(torch, f"{name}_cell"), n)) for name, n in _RECURRENT.items()),
    _op("setitem.slice", functools.partial(_assign, lambda x: (..., slice(1, 3))), (3, 4), (3, 2)),
    _op("setitem.index", functools.partial(_assign, lambda x: _integers(x, 0, 2)), (3, 4), (2, 4)),
    _op("setitem.mask", functools.partial(_assign, lambda x: x > 0), (3, 4), ()),
    _op("setitem.number", lambda x: _assign(lambda x: x > 0, x, 1.5), (3, 4)),
    _op("copy_", torch.Tensor.copy_, (3, 4), (4,)),
    _op("type_as", torch.Tensor.type_as, (3, 4), (4,)),
    _op("new_tensor", lambda x: x + x.new_tensor([1, 2, 3]), (2, 3)),
    _op("arange.length", lambda x: x + torch.arange(x.shape[-1], dtype=x.dtype, device=x.device), (2, 3)),
    _op("iterate", lambda x: [row * 2 for row in x], (2, 3)),
    _op("pad_sequence", lambda *rows: torch.nn.utils.rnn.pad_sequence(list(rows)), (2, 3), (4, 3)),
    _op("weight_norm", lambda v, g: torch._weight_norm(v, g, 0), (3, 4), (3, 1)),
    _op("fold", lambda x: F.fold(x, (3, 3), 2), (1, 8, 4)),
    _op("affine_grid", lambda x: F.affine_grid(x, [1, 1, 3, 3], False), (1, 2, 3)),
    _op("lp_pool2d", lambda x: F.lp_pool2d(x, 2, 2), (1, 2, 4, 4)),
    _op("gumbel_softmax", functools.partial(F.gumbel_softmax, hard=True), (3, 4)),
    _op("conv_tbc", F.conv_tbc, (5, 2, 3), (2, 3, 4), (4,)),
    # The usual calls of ops whose samples in OpInfo are too odd to export.
    _op("topk.usual", lambda x: x.topk(2), (3, 4)),
    _op("sort.usual", lambda x: (*x.sort(), x.argsort()), (3, 4)),
    _op("cdist.usual", torch.cdist, (3, 4), (2, 4)),
    _op("threshold.usual", lambda x: F.threshold(x, 0, 0), (3, 4)),
    _op("index_add.usual", lambda x, y: x.index_add(0, _integers(x, 0, 2), y), (3, 4), (2, 4)),
    _op(
        "index_put.adding",
        lambda x, y: x.index_put((_integers(x, 0, 2),), y, accumulate=True),
        (3, 4),
        (2, 4),
    ),
    _op("instance_norm.usual", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 3, 4), (3,), (3,)),
    _op("batch_norm.usual", lambda x, m, w, b: F.batch_norm(x, m, m * m + 1, w, b), (2, 3), *[(3,)] * 3),
    _op("adaptive_avg_pool2d.usual", lambda x: [F.adaptive_avg_pool2d(x, n) for n in (1, 2)], (1, 2, 4, 4)),
    _op("adaptive_max_pool2d.usual", lambda x: [F.adaptive_max_pool2d(x, n) for n in (1, 2)], (1, 2, 4, 4)),
    _op("split.sizes", lambda x: (*x.split([1, x.size(1) - 1], 1), *x.chunk(2, 1)), (3, 4)),
    _op("fake_quantize", lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -128, 127), (3, 4)),
    _op("fake_quantize.channels", _quantise_channels, (3, 4), (3,)),
    _op("fake_quantize.fused", _observe_and_quantise, (3, 4)),
    _op("attention.causal_bias", _causal_attention, (1, 2, 3, 8), (1, 2, 4, 8), (1, 2, 4, 8)),
]
