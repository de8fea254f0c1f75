"""The import path under which programs written for NVIDIA's apex look for amp's state."""

from apex.amp.state import maybe_print
from apex.amp.state import process as _amp_state
from apex.amp.state import refuse as warn_or_err
from apex.amp.training.scale_loss import master_params

__all__ = ["_amp_state", "master_params", "maybe_print", "warn_or_err"]
