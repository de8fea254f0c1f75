"""Ops that do not export to ONNX in 16 bits, by their function's name. tests/sweeps/export.py finds them.

Each key is the first opset in which those ops do. An in-place form or an operator counts as its op.
"""

from math import inf

FLOAT16 = {
    14: "cumsum",
    20: "isinf isfinite isposinf isneginf nan_to_num isclose allclose",
    inf: (
        # ONNX has no such form
        "arange linspace logspace celu fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
        "complex view_as_complex polar stft istft native_batch_norm native_batch_norm_legit "
        # onnxruntime has no kernel
        "scatter_add scatter_reduce index_add index_put unsafe_masked_index_put_accumulate "
        "rand randn affine_grid "
        # torch has none on the CPU
        "avg_pool3d rrelu det logdet slogdet cdist quantile nanquantile "
        + " ".join(
            f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")
        )
    ),
}

# And those above.
BFLOAT16 = {
    14: "batch_norm",
    15: "pow rpow ipow square native_layer_norm layer_norm pairwise_distance gaussian_nll_loss "
    "triplet_margin_with_distance_loss",
    16: "where masked_fill setitem ge le greater_equal less_equal leaky_relu prelu softshrink hardshrink "
    "logit tile embedding_bag",
    20: "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full "
    "new_empty mse_loss",
    22: "acos acosh asin asinh atan atanh atan2 arccos arccosh arcsin arcsinh arctan arctanh arctan2 "
    "cos cosh sin sinc sinh tan round elu selu softplus mish hardsigmoid hardswish "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc "
    "lstm gru rnn_tanh rnn_relu instance_norm group_norm native_group_norm local_response_norm "
    "grid_sample grid_sampler grid_sampler_2d grid_sampler_3d nll_loss "
    "bernoulli multinomial normal uniform rand_like randn_like randint_like "
    + " ".join(
        f"{kind}_pool{rank}d{more}"
        for kind in ("avg", "max", "lp", "adaptive_avg", "adaptive_max")
        for rank in "123"
        for more in ("", "_with_indices")
    ),
    inf: "einsum topk sort argsort msort unique interpolate "
    # these become sequences
    "atleast_1d atleast_2d atleast_3d hstack vstack dstack row_stack column_stack unbind",
}

# In every opset, under the TorchScript exporter alone. Most of the first get float32 constants.
FLOAT16_IN_TORCHSCRIPT = {
    inf: "addcmul diagonal log10 cosine_similarity pairwise_distance triplet_margin_loss "
    "triplet_margin_with_distance_loss atleast_1d atleast_2d atleast_3d"
}
BFLOAT16_IN_TORCHSCRIPT = {
    inf: "outer ger tensordot tensor_split "
    "broadcast_tensors std var std_mean var_mean vector_norm lerp kl_div multilabel_soft_margin_loss gru_cell"
}
# That exporter casts an integer operand of these to complex128, where it means bfloat16.
PROMOTING = (
    "add sub subtract mul multiply div divide truediv true_divide floordiv mod fmod remainder pow radd rsub "
    "rmul rdiv rtruediv rmod iadd isub imul idiv itruediv max maximum min minimum eq ne lt le gt ge"
)
