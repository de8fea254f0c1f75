"""The policy for torch.linalg, torch.special, torch.fft and registered ops, by dotted name."""

import torch

MODULE = torch

FP16_FUNCS = [
    "linalg.matmul", "linalg.multi_dot",
]  # fmt: skip

FP32_FUNCS = [
    "special.softmax", "special.log_softmax", "special.logsumexp", "special.expm1", "special.erfinv",
    "special.log1p", "special.multigammaln", "linalg.norm", "linalg.vector_norm", "linalg.matrix_norm",
    # Boxes need their digits. These exist once torchvision is imported.
    "ops.torchvision.nms", "ops.torchvision.roi_align", "ops.torchvision.roi_pool",
    "ops.torchvision.ps_roi_align", "ops.torchvision.ps_roi_pool", "ops.torchvision.deform_conv2d",
    # No 16-bit kernel
    "linalg.cholesky", "linalg.cholesky_ex", "linalg.det", "linalg.slogdet", "linalg.inv", "linalg.inv_ex",
    "linalg.pinv", "linalg.solve", "linalg.solve_ex", "linalg.solve_triangular", "linalg.lstsq", "linalg.svd",
    "linalg.svdvals", "linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.eigvalsh", "linalg.qr",
    "linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex", "linalg.lu_solve", "linalg.ldl_factor",
    "linalg.ldl_factor_ex", "linalg.ldl_solve", "linalg.householder_product", "linalg.tensorinv",
    "linalg.tensorsolve", "linalg.polar", "linalg.vander", "linalg.matrix_exp", "linalg.matrix_sqrth",
    "linalg.matrix_power", "linalg.matrix_rank", "linalg.cond", "sparse.sampled_addmm", "special.airy_ai",
    "special.erfcx", "special.i1", "special.i1e", "special.log_ndtr", "special.ndtri", "special.zeta",
    *(f"special.{name}" for name in dir(torch.special) if "bessel" in name or "polynomial" in name),
    *(f"fft.{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")),
]  # fmt: skip

CASTS = [
    "linalg.cross", "linalg.vecdot", "sparse.mm", "sparse.addmm",
]  # fmt: skip
