"""Has a tensor been written? Version counters miss `.data`, numpy, collectives and fused optimizers.

So its storage gets torch's mark for copy-on-write, with nobody to share it with. The first access for
writing, in any thread, clears the mark and copies nothing.
"""

from __future__ import annotations

import gc
import sys
import threading

import torch
from torch import Tensor

from apex._torch import tensors as torch_tensors
from apex._torch.tensors import can_mark, has_other_owner, tensors_on

lock = threading.RLock()  # torch does not expect two threads to set or clear one mark
_graphs = {"references": 0, "alive": False}


def watch(tensor: Tensor) -> bool:
    """Mark its memory, unless something may hold a pointer to that already. Hold `lock`."""
    if not (can_mark() and _is_unshared(tensor)) or (tensor.is_cuda and _any_graph_is_alive()):
        return False
    try:
        if not torch_tensors.is_marked(tensor):
            torch_tensors.lazy_clone(tensor.detach())
    except RuntimeError:  # the memory is not torch's own
        return False
    return _is_unshared(tensor)  # another thread may have begun a write before the mark


def unwatch(storage: torch.UntypedStorage) -> None:
    """Before it may be resized, which torch gets wrong for a marked storage."""
    with lock:
        storage.data_ptr()


def _is_unshared(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return (
        tensors_on(storage) == 1
        and storage.resizable()  # which numpy ends
        and not (tensor.is_cpu and storage.is_shared())
        and storage.nbytes() == tensor.nbytes
        and (tensor.requires_grad or not has_other_owner(tensor))
    )


def _any_graph_is_alive() -> bool:
    """A replay writes unseen. torch keeps no list of graphs, but each of them refers to their class."""
    kind = torch.cuda.CUDAGraph
    if (references := sys.getrefcount(kind)) != _graphs["references"]:
        _graphs.update(references=references, alive=kind in map(type, gc.get_referrers(kind)))
    return bool(_graphs["alive"])
