"""Which op runs in which precision at O1. Edit the lists before `amp.initialize` reads them.

FP16_FUNCS run in the level's 16-bit type and FP32_FUNCS in float32. CASTS and SEQUENCE_CASTS run in float32
when their operands are mixed. A name that this version of torch lacks is passed over.
"""

from apex.amp.lists import functional_overrides, other_overrides, tensor_overrides, torch_overrides

__all__ = ["functional_overrides", "other_overrides", "tensor_overrides", "torch_overrides"]
