"""The policy for torch.linalg, torch.special, torch.fft and registered ops, by dotted name."""

import torch

MODULE = torch

FP16_FUNCS = [
    "linalg.matmul", "linalg.multi_dot",
]  # fmt: skip

FP32_FUNCS = [
    "special.softmax", "special.log_softmax", "special.logsumexp", "special.expm1", "special.erfinv",
    "linalg.norm", "linalg.vector_norm", "linalg.matrix_norm",
    # Boxes need their digits. These exist once torchvision is imported.
    "ops.torchvision.nms", "ops.torchvision.roi_align", "ops.torchvision.roi_pool",
    "ops.torchvision.ps_roi_align", "ops.torchvision.ps_roi_pool", "ops.torchvision.deform_conv2d",
    # No 16-bit kernel
    "linalg.cholesky", "linalg.cholesky_ex", "linalg.det", "linalg.slogdet", "linalg.inv", "linalg.inv_ex",
    "linalg.pinv", "linalg.solve", "linalg.solve_ex", "linalg.solve_triangular", "linalg.lstsq", "linalg.svd",
    "linalg.svdvals", "linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.eigvalsh", "linalg.qr",
    "linalg.lu", "linalg.lu_factor", "linalg.matrix_exp", "linalg.matrix_rank", "linalg.cond", "fft.fft",
    "fft.fft2", "fft.fftn", "fft.rfft", "fft.rfft2", "fft.rfftn", "fft.hfft", "fft.ifft", "fft.ifft2",
    "fft.ifftn", "fft.irfft", "fft.irfft2", "fft.irfftn", "fft.ihfft",
]  # fmt: skip

CASTS = [
    "linalg.cross", "linalg.vecdot", "sparse.mm", "sparse.addmm",
]  # fmt: skip
