"""The policy for the functions of torch itself."""

import torch

MODULE = torch

FP16_FUNCS = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc",
    "convolution", "prelu", "addmm", "addmv", "addr", "matmul", "mm", "mv", "addbmm", "baddbmm", "bmm",
    "einsum", "tensordot", "chain_matmul",
    # Recurrent layers
    "rnn_relu", "rnn_tanh", "gru", "lstm", "rnn_relu_cell", "rnn_tanh_cell", "gru_cell", "lstm_cell",
]  # fmt: skip

FP32_FUNCS = [
    # Wide range
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh",
    "tan", "pow",
    # Reductions
    "cumprod", "cumsum", "dist", "norm", "prod", "std", "sum", "var", "renorm", "std_mean", "var_mean",
    "nansum", "logsumexp", "logcumsumexp", "cdist",
    # Other spellings
    "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm",
    # No 16-bit kernel
    "stft", "istft", "quantile", "nanquantile", "polar", "complex", "view_as_complex", "inverse", "pinverse",
    "det", "logdet", "slogdet", "cholesky", "cholesky_solve", "cholesky_inverse", "svd", "qr", "lu_solve",
    "triangular_solve", "matrix_exp", "histc",
]  # fmt: skip

CASTS = [
    "addcdiv", "addcmul", "atan2", "cross", "bilinear", "dot", "add", "div", "mul", "eq", "equal", "ge", "gt",
    "le", "lt", "ne", "sub", "true_divide", "where", "lerp", "vdot", "inner", "heaviside", "isclose",
    "allclose",
    # Writes by index, which want one dtype
    "index_put", "index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "scatter_reduce",
    "masked_scatter", "put",
]  # fmt: skip

SEQUENCE_CASTS = [
    "cat", "stack", "concat", "concatenate", "hstack", "vstack", "dstack", "meshgrid",
]  # fmt: skip
