"""Data-parallel training on torch.distributed. See docs/distributed.md."""

from apex import _needs_torch  # noqa: F401
from apex.parallel import LARC
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.sync_batchnorm import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
