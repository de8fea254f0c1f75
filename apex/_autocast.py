"""amp enables autocast to say that it is casting. Layers that follow autocast have to tell the two apart."""

from __future__ import annotations

import threading

import torch

from apex._torch.dynamo import constant_under_dynamo


class _ThreadState(threading.local):
    amps_dtype: torch.dtype | None = None


thread = _ThreadState()


@constant_under_dynamo
def users_dtype(device_type: str) -> torch.dtype | None:
    """That of the autocast block which the user has opened for this device, if any."""
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    dtype = torch.get_autocast_dtype(device_type)
    return None if dtype is thread.amps_dtype else dtype
