from apex import _needs_torch  # noqa: F401
from apex.fused_dense.fused_dense import FusedDense, FusedDenseGeluDense

__all__ = ["FusedDense", "FusedDenseGeluDense"]
