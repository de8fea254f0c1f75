"""Make up an input that differs from the example, in its values and along its dynamic axes.

Nothing is known of what the model accepts, so the candidates go from bold to cautious and the caller
takes the first that the PyTorch model runs. Integers only take values that the example has, since a
bad index on a GPU would end the process.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping

import torch

from apex.amp.export.onnx.calls import Call

# For each leaf, the sizes that each of its dynamic axes may have.
DynamicAxes = Mapping[int, Mapping[int, range]]


def candidates(example: Call, axes: DynamicAxes, seed: int) -> Iterator[tuple[Call, bool]]:
    """Inputs, each with whether it has a second size."""
    for sized in (*_resized(example, axes), example):
        for varied in _varied(sized, torch.Generator().manual_seed(seed), shift=1 + seed):
            if sized is not example or varied.differs_from(example):
                yield varied, sized is not example


def _resized(example: Call, axes: DynamicAxes) -> Iterator[Call]:
    """Axes of equal size stay equal. Smaller comes first: it is cheaper, and within any position table."""
    largest_integers = [int(t.max()) for t in example.tensors.values() if _is_integer(t) and t.numel()]

    def step(size: int, *, far: bool) -> int:
        stride = 32 if size % 32 == 0 and size > 32 else 1
        smaller = max(size // (2 * stride) * stride, 2) if far else size - stride
        is_indexed = any(smaller <= value <= size for value in largest_integers)
        if size > 2 and not is_indexed:
            return smaller
        return step(size, far=False) if far else size + stride

    rules: list[Callable[[int], int]] = [
        lambda size: step(size, far=True),  # one step away, a size that tracing fixed errs too little to show
        lambda size: step(size, far=False),
        lambda size: 2 * size,
        lambda size: max(size // 2, 1),
    ]
    everything = [(index, axis) for index in axes for axis in axes[index]]
    by_size = {example.leaves[index].shape[axis] for index, axis in everything}
    subsets = [
        [pair for pair in everything if example.leaves[pair[0]].shape[pair[1]] == n] for n in sorted(by_size)
    ]
    seen = []
    for chosen, rule in itertools.product([everything, *subsets], rules):
        sizes = {(index, axis): rule(example.leaves[index].shape[axis]) for index, axis in chosen}
        tensors = example.tensors
        allowed = all(size in axes[i][axis] and tensors[i].shape[axis] for (i, axis), size in sizes.items())
        if (
            allowed
            and sizes not in seen
            and any(n != tensors[i].shape[axis] for (i, axis), n in sizes.items())
        ):
            seen.append(sizes)
            for (index, axis), size in sizes.items():
                tensor = tensors[index]
                # Each slice is repeated in place, so whatever was sorted stays sorted.
                picks = torch.arange(size, device=tensor.device)
                picks = picks * tensor.shape[axis] // size if size > tensor.shape[axis] else picks
                tensors[index] = tensor.index_select(axis, picks)
            changes = {example.leaves[index].shape[axis]: size for (index, axis), size in sizes.items()}
            yield example.replacing(
                {index: _relengthed(tensor, changes) for index, tensor in tensors.items()}
            )


def _relengthed(tensor: torch.Tensor, changes: Mapping[int, int]) -> torch.Tensor:
    """In a list of lengths, a sequence that filled its axis still does."""
    if tensor.ndim != 1 or not _is_integer(tensor) or not tensor.numel() or _is_data(tensor):
        return tensor
    longest = int(tensor.max())
    if longest <= 2 or longest not in changes:
        return tensor
    return tensor.masked_fill(tensor == longest, changes[longest]).clamp(max=changes[longest])


def _varied(call: Call, generator: torch.Generator, shift: int) -> Iterator[Call]:
    tensors = {index: tensor for index, tensor in call.tensors.items() if tensor.numel()}
    data = {index: tensor for index, tensor in tensors.items() if _is_data(tensor)}
    # With nothing but masks or dummies such as torch.ones, the first input is the data.
    data = data or dict(itertools.islice(tensors.items(), 1))
    padded = {index: _padded(tensor) for index, tensor in tensors.items() if index not in data}
    bold = {index: _shuffled(tensor, generator, shift, mirror=True) for index, tensor in data.items()}
    yield call.replacing(padded | bold)
    yield call.replacing({index: _shuffled(x, generator, shift, mirror=False) for index, x in data.items()})
    yield call.replacing({index: x.flip(0) for index, x in data.items() if x.ndim})
    yield call.replacing(
        {index: tensor * 0.9 for index, tensor in data.items() if tensor.is_floating_point()}
    )


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _is_data(tensor: torch.Tensor) -> bool:
    """Not a mask, which has two values, nor lengths, offsets or positions, which are sorted."""
    if tensor.is_complex():
        return True
    if tensor.dtype == torch.bool or ((tensor == tensor.min()) | (tensor == tensor.max())).all():
        return False
    if tensor.is_floating_point():
        return bool(tensor.isfinite().all())
    steps = tensor.long().diff(dim=-1)
    return not ((steps >= 0).all() or (steps <= 0).all())


def _padded(mask: torch.Tensor) -> torch.Tensor:
    """A mask that hides nothing proves nothing: hide its last position."""
    if mask.ndim < 2 or mask.shape[-1] < 2 or mask.is_floating_point() or mask.is_complex():
        return mask
    if not ((mask == 1).all() or (mask.dtype == torch.bool and not mask.any())):
        return mask
    mask = mask.clone(memory_format=torch.contiguous_format)
    mask.view(-1)[-1] = not mask.view(-1)[-1]
    return mask


def _shuffled(tensor: torch.Tensor, generator: torch.Generator, shift: int, *, mirror: bool) -> torch.Tensor:
    """Other values from the same range, with neighbours still neighbours."""
    moved = tensor.flip(-1).roll(shift, -1) if tensor.ndim else tensor
    if tensor.is_complex():
        return moved * 0.9j
    if not tensor.is_floating_point():
        return _other_integers(tensor, moved)
    low, high = tensor.min().item(), tensor.max().item()
    noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
    if low == high:
        return tensor + (noise if mirror else noise.abs()) * (abs(low) or 1.0) / 2
    # Mirrored, a sum or a mean changes sign, and a branch that tracing fixed shows.
    moved = -moved if mirror and low < -high / 2 and high > -low / 2 else moved
    return (moved + 0.1 * tensor.std() * noise).clamp(low, high)


def _other_integers(tensor: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    for other in (moved, tensor.flip(0) if tensor.ndim else tensor):
        if not torch.equal(other, tensor):
            return other
    # All alike. The next value towards zero is as valid an index, and after 0 so is 1 in any real table.
    other = tensor.clone(memory_format=torch.contiguous_format)
    value = int(other.view(-1)[-1])
    other.view(-1)[-1] = value - 1 if value > 0 else value + 1
    return other
