"""The policy for torch.nn.functional."""

import torch.nn.functional

MODULE = torch.nn.functional

FP16_FUNCS = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc",
    "linear", "scaled_dot_product_attention", "multi_head_attention_forward",
]  # fmt: skip

FP32_FUNCS = [
    # Resampling
    "interpolate", "grid_sample", "affine_grid",
    # Exponentials
    "softplus", "softmin", "log_softmax", "softmax", "gumbel_softmax", "gelu",
    # Sums of squares
    "layer_norm", "rms_norm", "group_norm", "local_response_norm", "normalize", "cosine_similarity",
    "pairwise_distance", "pdist", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    # Losses
    "poisson_nll_loss", "cosine_embedding_loss", "cross_entropy", "hinge_embedding_loss", "kl_div", "l1_loss",
    "mse_loss", "margin_ranking_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
    "multi_margin_loss", "nll_loss", "binary_cross_entropy_with_logits", "smooth_l1_loss", "soft_margin_loss",
    "triplet_margin_loss", "ctc_loss", "huber_loss", "gaussian_nll_loss", "triplet_margin_with_distance_loss",
    "linear_cross_entropy",
    # No 16-bit kernel on the CPU
    "avg_pool3d", "rrelu",
]  # fmt: skip

CASTS = [
    "embedding_bag", "fractional_max_pool2d", "fractional_max_pool2d_with_indices", "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
]  # fmt: skip

BANNED_FUNCS = [
    (
        "binary_cross_entropy",
        "binary_cross_entropy and BCELoss are unsafe on 16-bit probabilities, which round to 0 and 1. Drop "
        "the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss, or call "
        "amp.register_float_function(torch, 'sigmoid') before amp.initialize.",
    ),
]
