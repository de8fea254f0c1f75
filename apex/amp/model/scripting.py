"""TorchScript's compiler records no casts, so it gets a twin of a 16-bit model that has one dtype."""

import torch
from torch import Tensor, nn

from apex._torch.modules import SLOTS, BatchNorm, own_buffers, own_children, own_parameters
from apex.amp.model.state_dicts import masters_in, own_tensors
from apex.amp.model.survey import LINK
from apex.optimizers.masters import current_values

_TAKE_ONE_TENSOR = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm)


def scriptable(model: nn.Module) -> nn.Module:
    """That is the model's own, unless a buffer would lose digits in it. Then it is float32."""
    dtype = vars(model)[LINK].model.properties.cast_model_type
    modules = [module for module in model.modules() if not isinstance(module, BatchNorm)]
    tensors = [
        tensor for module in modules for _, tensor in own_tensors(module) if tensor.is_floating_point()
    ]
    if all(tensor.dtype is dtype for tensor in tensors):
        return model
    with torch.no_grad():
        buffers = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
        is_exact = all(torch.equal(buffer.to(dtype).to(buffer.dtype), buffer) for buffer in buffers)
        is_half = is_exact and any(tensor.dtype is dtype for tensor in tensors)
        dtype, masters = dtype if is_half else torch.float32, {m.param: m for m in masters_in(model)}
        cast = {}
        for tensor in (tensor for tensor in tensors if tensor.dtype is not dtype):
            values = (current_values(masters[tensor]) if tensor in masters else tensor).to(dtype)
            cast[tensor] = (
                nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
            )
    return _twin(model, cast, widens_inputs=not is_half)


def _twin(module: nn.Module, cast: dict[Tensor, Tensor], widens_inputs: bool) -> nn.Module:
    if isinstance(module, (torch.jit.ScriptModule, BatchNorm)):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: value for name, value in vars(module).items() if name != "__prepare_scriptable__"}
    )
    vars(twin).update({name: vars(module)[name].copy() for name in (*SLOTS, "_forward_pre_hooks")})
    for slots in (own_parameters(twin), own_buffers(twin)):
        for name in [name for name, tensor in slots.items() if tensor in cast]:
            setattr(twin, name, cast[slots[name]])
    children = own_children(twin)
    children.update(
        {name: _twin(child, cast, widens_inputs) for name, child in children.items() if child is not None}
    )
    if widens_inputs and type(twin) in _TAKE_ONE_TENSOR:
        twin.register_forward_pre_hook(_widen_input)
    return twin


def _widen_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    return (inputs[0].float(),)
