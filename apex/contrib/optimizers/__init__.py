"""The optimizers of apex's first releases. New code should use `apex.optimizers` with `apex.amp`."""

from apex.contrib.optimizers.fp16_optimizer import FP16_Optimizer
from apex.contrib.optimizers.fused_adam import FusedAdam

__all__ = ["FP16_Optimizer", "FusedAdam"]
