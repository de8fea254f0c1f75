"""A hash of a 16-bit tensor's bits, which reveals edits that bump no version counter."""

from __future__ import annotations

import torch
from torch import Tensor

from apex.kernels.backends import native_ops
from apex.kernels.calls import Tensors

# The constants of csrc/common/fingerprint.h, as int32.
_POSITION_STEP = 0x9E3779B1 - 2**32
_MIXER = 0x2C1B3C6D
_BLOCK_WORDS = {"cpu": 1 << 17}  # stays in the cache; other devices prefer few, large launches


def fingerprint(tensors: Tensors) -> Tensor:
    """One int64 for each tensor, on the first one's device. Elements count in the order they lie in memory.

    A change of one element always changes the hash. Larger edits go unseen only by a chance collision.
    """
    if not tensors:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    device = tensors[0].device
    with torch.no_grad():
        if (ops := native_ops(device, tensors)) is not None:
            hashes, declined = ops.fingerprint(list(tensors))
            if not declined:
                return hashes
        return torch.stack([_hash_one(tensor).to(device) for tensor in tensors])


def _hash_one(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(
            f"fingerprint takes dense float16 and bfloat16 tensors, not {tensor.dtype} in {tensor.layout}."
        )
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    flat = tensor.permute(outermost_first).contiguous().view(-1)
    if (ops := native_ops(flat.device, [flat])) is not None:
        return ops.fingerprint([flat])[0][0]
    return _reference(flat)


def _reference(flat: Tensor) -> Tensor:
    """The wrapping sum of the squares of the 32-bit words, each mixed with its position."""
    block_words = _BLOCK_WORDS.get(flat.device.type, 1 << 23)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for start in range(0, len(flat), 2 * block_words):
        block = flat[start : start + 2 * block_words].view(torch.int16)
        if len(block) % 2 or block.storage_offset() % 2 or block.stride(0) != 1:
            block = torch.cat([block, block.new_zeros(len(block) % 2)])
        words = block.view(torch.int32)
        first_key = (start // 2 * _POSITION_STEP + 2**31) % 2**32 - 2**31
        mixed = torch.arange(len(words), dtype=torch.int32, device=flat.device)
        mixed.mul_(_POSITION_STEP).add_(first_key).add_(words)
        mixed.bitwise_xor_((mixed >> 15).bitwise_and_(0x1FFFF)).mul_(_MIXER)
        total += mixed.long().bitwise_and_(0xFFFFFFFF).square_().sum()
    return total
