"""What `initialize` does to a model."""

from apex.amp.model.selection import kept_modules, select_modules
from apex.amp.model.state_dicts import O2StateDictHook, own_tensors
from apex.amp.model.survey import half_dtype_of
from apex.amp.model.weights import convert, is_affine_batch_norm

__all__ = [
    "O2StateDictHook",
    "convert",
    "half_dtype_of",
    "is_affine_batch_norm",
    "kept_modules",
    "own_tensors",
    "select_modules",
]
