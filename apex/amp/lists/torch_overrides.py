"""The policy for the functions of torch itself."""

import torch

MODULE = torch

FP16_FUNCS = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc",
    "convolution", "prelu", "addmm", "addmv", "addr", "matmul", "mm", "mv", "addbmm", "baddbmm", "bmm",
    "einsum", "tensordot", "chain_matmul", "_convolution", "_grouped_mm",
    # Recurrent layers
    "rnn_relu", "rnn_tanh", "gru", "lstm", "rnn_relu_cell", "rnn_tanh_cell", "gru_cell", "lstm_cell",
]  # fmt: skip

# The in-place form of any other op in FP32_FUNCS refuses a 16-bit tensor. These round their result to it.
ALLOWED_IN_PLACE = ["arccos", "arcsin", "log1p", "square", "ldexp", "mvlgamma", "rrelu"]

FP32_FUNCS = [
    *ALLOWED_IN_PLACE,
    # Wide range
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh",
    "tan", "pow",
    # Reductions
    "cumprod", "cumsum", "dist", "norm", "prod", "std", "sum", "var", "renorm", "std_mean", "var_mean",
    "nansum", "logsumexp", "logcumsumexp", "cdist", "trace", "trapz", "trapezoid", "cumulative_trapezoid",
    # Other spellings
    "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "native_layer_norm",
    "native_group_norm", "frobenius_norm", "nuclear_norm", "grid_sampler", "grid_sampler_2d",
    "grid_sampler_3d", "kl_div", "ctc_loss", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "hinge_embedding_loss", "margin_ranking_loss", "poisson_nll_loss", "triplet_margin_loss",
    # Scales and observed ranges need their digits
    "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine", "fused_moving_avg_obs_fake_quant",
    # No 16-bit kernel
    "stft", "istft", "quantile", "nanquantile", "polar", "complex", "view_as_complex", "inverse", "pinverse",
    "det", "logdet", "slogdet", "cholesky", "cholesky_solve", "cholesky_inverse", "svd", "qr", "lu_solve",
    "triangular_solve", "matrix_exp", "matrix_power", "histc", "histogram", "histogramdd", "geqrf", "orgqr",
    "ormqr", "lu", "_sample_dirichlet", "_standard_gamma", "binomial",
]  # fmt: skip

CASTS = [
    "addcdiv", "addcmul", "atan2", "cross", "bilinear", "dot", "add", "div", "mul", "eq", "equal", "ge", "gt",
    "le", "lt", "ne", "sub", "true_divide", "where", "lerp", "vdot", "inner", "heaviside", "isclose",
    "allclose", "embedding_bag",
    # Writes by index, which want one dtype
    "index_put", "index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "scatter_reduce",
    "masked_scatter", "put",
]  # fmt: skip

SEQUENCE_CASTS = [
    "cat", "stack", "concat", "concatenate", "hstack", "vstack", "dstack", "meshgrid", "cartesian_prod",
]  # fmt: skip
