"""The calling convention of the functions in `amp_C`."""

from apex import _needs_torch  # noqa: F401
from apex.multi_tensor_apply.multi_tensor_apply import MultiTensorApply

multi_tensor_applier = MultiTensorApply(65536)

__all__ = ["MultiTensorApply", "multi_tensor_applier"]
