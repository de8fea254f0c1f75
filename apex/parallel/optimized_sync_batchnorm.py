"""The path under which programs and pickles made with NVIDIA's apex know SyncBatchNorm."""

from apex.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
