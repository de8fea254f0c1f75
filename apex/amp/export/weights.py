"""Float32 stand-ins for a model's 16-bit tensors.

The tensors are replaced, not their `.data`: what was exported keeps referring to the stand-ins afterwards.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex.amp.levels import HALF_DTYPES
from apex.amp.masters import (
    Master,
    edited_in_model,
    mark_in_step,
    recorded_fingerprints,
    take_model_edits,
    with_model_edits,
    write_to_model,
)
from apex.amp.model import masters_in, own_tensors
from apex.amp.training.stash import temporary_masters


@contextlib.contextmanager
def fp32_weights(
    models: Iterable[nn.Module], only: Callable[[nn.Module], bool] = lambda module: True
) -> Iterator[None]:
    """Give the models float32 tensors for the block: the master weights, or else the 16-bit ones upcast.

    Training, loading and editing inside the block reach the real weights.
    """
    with contextlib.ExitStack() as undo:
        with torch.inference_mode(False), _torch_private.without_function_modes():
            models = list(models)
            swap = _Swap({m.param: m for model in models for m in masters_in(model)}, only, undo)
            for model in models:
                if not isinstance(model, torch.jit.ScriptModule):
                    swap.visit(model, False)
        yield


class _Swap:
    def __init__(
        self, masters: dict[Tensor, Master], only: Callable[[nn.Module], bool], undo: contextlib.ExitStack
    ) -> None:
        self.masters, self.only, self.undo = masters, only, undo
        self.stand_ins: dict[Tensor, Tensor] = {}  # tied tensors stay tied

    def visit(self, module: nn.Module, chosen: bool) -> None:
        chosen = chosen or self.only(module)
        halves = [(name, t) for name, t in own_tensors(module) if chosen and t.dtype in HALF_DTYPES]
        if halves:
            self.undo.callback(_torch_private.refresh_rnn_weights, module)
            for name, tensor in halves:
                self.undo.callback(_put_back, module, name, tensor, self._stand_in(tensor))
                _slots(module, name)[name] = self._stand_in(tensor)
            _torch_private.refresh_rnn_weights(module)
        children = _torch_private.own_children(module)
        for name, child in list(children.items()):
            if isinstance(child, torch.jit.ScriptModule):
                self._replace_scripted(children, name, chosen)
            elif child is not None:
                self.visit(child, chosen)

    def _replace_scripted(self, children: dict[str, nn.Module], name: str, chosen: bool) -> None:
        """A traced parent shares its TorchScript children with the model, so these are copied whole."""
        child = children[name]
        if not (chosen or self.only(child)) or all(t.dtype not in HALF_DTYPES for t in _tensors(child)):
            return
        twin = copy.deepcopy(child)
        for original, copied in zip(child.modules(), twin.modules(), strict=True):
            for tensor_name, tensor in own_tensors(original):
                if tensor.dtype in HALF_DTYPES:
                    setattr(copied, tensor_name, self._stand_in(tensor))
        self.undo.callback(children.__setitem__, name, child)
        children[name] = twin

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self.stand_ins:
            self.stand_ins[tensor] = self.undo.enter_context(_standing_in(tensor, self.masters.get(tensor)))
        return self.stand_ins[tensor]


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _slots(module: nn.Module, name: str) -> dict[str, Tensor]:
    parameters = _torch_private.own_parameters(module)
    return parameters if name in parameters else _torch_private.own_buffers(module)


def _put_back(module: nn.Module, name: str, tensor: Tensor, stand_in: Tensor) -> None:
    slots = _slots(module, name)
    if (current := slots.get(name)) is stand_in:
        slots[name] = tensor
    elif current is not None and current.is_floating_point():  # forward assigned a new buffer
        current.data = current.detach().to(tensor.dtype)


@contextlib.contextmanager
def _standing_in(tensor: Tensor, master: Master | None) -> Iterator[Tensor]:
    """Point the tensor's master at a stand-in. A tensor that has none becomes the stand-in's master."""
    unedited = None
    if master is None:
        master = temporary_masters[tensor] = Master(tensor, tensor)
    elif edited_in_model([master]):  # as by an EMA swap, which the user will undo after the export
        unedited = master.weight.data
        master.weight.data = with_model_edits(master)
    earlier_fingerprint = master.fingerprint
    values = master.weight.detach().to(tensor.device, torch.float32, copy=True)
    _point_at(
        master, nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    )
    mark_in_step([master])
    at_entry = recorded_fingerprints([master])
    try:
        yield master.param
    finally:
        with _torch_private.without_function_modes():
            take_model_edits([master])
            changed = recorded_fingerprints([master]) != at_entry
            if master.param.requires_grad != tensor.requires_grad and tensor.is_leaf:
                tensor.requires_grad_(master.param.requires_grad)
            _point_at(master, tensor)
            master.fingerprint = earlier_fingerprint
            if temporary_masters.pop(tensor, None) is None and changed:
                write_to_model([master])
                mark_in_step([master])
            elif unedited is not None:
                master.weight.data = unedited


def _point_at(master: Master, param: Tensor) -> None:
    """A gradient that waits for its step goes along, so that `model.zero_grad()` can still discard it."""
    master.follow_cleared_grad()
    if param is not master.weight and master.weight.grad is not None and master.param.grad is not None:
        param.grad = master.param.grad.detach().to(param.dtype)
    master.param = param
    master.note_grad()
