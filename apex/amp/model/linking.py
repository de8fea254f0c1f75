"""The methods that each module of an initialised model gets. Copies and pickles leave them out."""

from __future__ import annotations

import copy
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from apex._torch import modes
from apex._torch.modules import APPLY_METHOD, CALL_METHOD, REPLICATE_METHOD
from apex._torch.tensors import set_data
from apex.amp.casting.recomputation import Record
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model import averaged_model, forward, scripting, stand_ins
from apex.amp.model.forward import Forward, Link
from apex.amp.model.methods import WeakMethod, disguised
from apex.amp.model.selection import KEPT
from apex.amp.model.state_dicts import (
    O2StateDictHook,
    masters_in,
    state_dict_hook,
    when_restored,
    without_hooks,
)
from apex.amp.model.survey import FLOATED, LINK, Model, model_of
from apex.amp.state import process
from apex.optimizers.masters import current_values
from apex.optimizers.watching import stand_in


def link_model(root: nn.Module, properties: Properties, output_dtype: Any, is_copy: bool = False) -> None:
    model = Model(root, properties, output_dtype, is_copy)
    _link_tree(root, model)
    with process.lock:
        process.models.add(root)
    process.add_hook(register_module_module_registration_hook, _on_new_child)
    with modes.without_function_modes():
        model.survey(root)


def _link_tree(module: nn.Module, model: Model) -> None:
    if "_modules" not in vars(module):  # in a pickle that began at this part, which is still to be restored
        return when_restored(module, lambda restored: _link_tree(restored, model))
    is_root, is_script = model.root() is module, isinstance(module, torch.jit.ScriptModule)
    is_needed = model.properties.half_dtype is not None or KEPT in vars(module)
    if is_root or (is_needed and model_of(module) is None):
        inner = vars(module)[LINK].inner if LINK in vars(module) else vars(module).get("forward")
        _link(module, Link(model, is_root, None if is_script else inner))
    for part in (module.modules() if is_script else [module]) if model.is_cast else ():
        O2StateDictHook.of(part).widens_all = not model.properties.master_weights
        for standing in process.stand_ins:
            standing.cover(part)
    for child in () if is_script else module.children():
        _link_tree(child, model)
    process.revision += 1


def _link(module: nn.Module, link: Link) -> None:
    attributes = vars(module)
    kind: Any = type(module)
    # Another library may have wrapped our method since, which finds the new link all the same.
    is_wrapped = LINK in attributes and not issubclass(type(attributes.get("forward")), WeakMethod)
    methods: dict[str, Callable[..., Any]] = {"__deepcopy__": _deep_copy, APPLY_METHOD: _apply}
    if isinstance(module, torch.jit.ScriptModule):  # which keeps its compiled method in `forward`
        methods[CALL_METHOD] = forward.forward
    else:
        methods |= {"__reduce_ex__": _reduce, REPLICATE_METHOD: _replicate}
    if link.model.is_cast and link.model.properties.master_weights:
        methods |= {"save_pretrained": stand_ins.save_pretrained} if hasattr(kind, "save_pretrained") else {}
        methods |= {"__prepare_scriptable__": scripting.scriptable} if link.is_root else {}
    attributes |= {LINK: link} | {name: WeakMethod(function, module) for name, function in methods.items()}
    if (
        CALL_METHOD not in methods
        and not is_wrapped
        and (link.is_root or kind.forward is not nn.Module.forward)
    ):
        method = attributes["forward"] = Forward(disguised(forward.forward, kind), module)
        method.link = link
    for name in ["save_pretrained", *["forward"] * link.is_root] if link.caller is None else ():
        if issubclass(type(attributes.get(name)), WeakMethod):
            attributes[name].outlive(module)


def unlink_model(root: nn.Module) -> None:
    model = model_of(root)
    for module in root.modules():
        vars(module).pop(KEPT, None)
        if LINK in vars(module) and vars(module)[LINK].model is model:
            _strip(vars(module))
            process.cast_modules.pop(module, None)
    process.models.discard(root)


def _strip(attributes: dict[str, Any], ours: dict[str, Any] | None = None) -> None:
    """`ours` are the original's attributes, if these are a copy of them."""
    ours = dict(attributes if ours is None else ours)
    for name in [LINK, *(name for name, value in ours.items() if issubclass(type(value), WeakMethod))]:
        attributes.pop(name, None)
    if ours[LINK].inner is not None:
        attributes.setdefault("forward", ours[LINK].inner)
    attributes |= without_hooks(attributes)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    link, childs = vars(parent).get(LINK), child is not None and vars(child).get(LINK)
    if link is not None and link.caller is None and child is not None:
        if not (childs and childs.model is not link.model):  # a part of another model stays that model's
            _link_tree(child, link.model)
        process.revision += 1
    elif process.cast_modules and isinstance(parent, averaged_model.AveragedModel):
        averaged_model.serve(parent)
    elif isinstance(parent, torch.fx.GraphModule) and childs and not torch.compiler.is_compiling():
        if childs.model.properties.patch_torch_functions and not childs.model.is_cast:
            link_model(parent, childs.model.properties, None, is_copy=True)  # fx has recorded no casts
        process.revision += 1


def _apply(module: Any, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Behind `to`, `float` and their kin. A weight that changes its dtype gets its master's values."""
    hook, model = state_dict_hook(module), vars(module)[LINK].model

    def converted(tensor: Tensor) -> Tensor:
        result, master = function(tensor), hook and hook.masters.get(tensor)
        return function(current_values(master)) if master and result.dtype is not tensor.dtype else result

    if model.is_cast and getattr(function, "__module__", "") == nn.Module.__module__:
        weight = next(module.parameters(), None)
        dtypes = {
            function(torch.empty(0, dtype=d, device=getattr(weight, "device", None))).dtype
            for d in HALF_DTYPES
        }
        if len(dtypes) == 1:
            vars(module).pop(FLOATED, None) if dtypes <= {*HALF_DTYPES} else vars(module).update(
                {FLOATED: True}
            )
    try:
        return getattr(type(module), APPLY_METHOD)(module, converted, *args, **kwargs)
    finally:
        process.revision += 1


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel tells its threads only whether autocast is enabled."""
    link, replica = copy.copy(vars(module)[LINK]), getattr(type(module), REPLICATE_METHOD)(module)
    if link.caller is None and link.model.revision != process.revision:
        link.model.survey(module)
        link = copy.copy(vars(module)[LINK])
    link.caller = threading.get_ident(), Record()
    _link(replica, link)
    return replica


def _reduce(module: Any, protocol: int) -> Any:
    """A part is saved as torch would. Only the whole model names apex."""
    plain = object.__new__(type(module))
    vars(plain).update(vars(module))
    _strip(vars(plain))
    masters = {id(master.param): master for master in masters_in(module)}
    make, arguments, *rest = plain.__reduce_ex__(protocol)
    saved = functools.partial(_with_masters, masters)
    arguments, rest = tuple(map(saved, arguments)), list(map(saved, rest))
    if (model := model_of(module)) is None:
        return make, arguments, *rest
    return restore, (make, arguments, model.properties.options, model.output_dtype), *rest


def restore(make: Any, arguments: Any, options: dict[str, Any], output_dtype: Any) -> nn.Module:
    """Pickles name this function."""
    module = make(*arguments)
    when_restored(module, lambda whole: link_model(whole, Properties(**options), output_dtype, is_copy=True))
    return module


def _with_masters(masters: dict[int, Any], value: Any) -> Any:
    return _State(value, masters) if masters and type(value) is dict else value


class _State(dict[str, Any]):
    """A module's attributes. `copy.copy` takes them as they are, and a pickle has masters for weights."""

    def __init__(self, attributes: dict[str, Any], masters: dict[int, Any]) -> None:
        super().__init__(attributes)
        self.masters = masters

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, ((name, self._saved(value)) for name, value in self.items())

    def _saved(self, value: Any) -> Any:
        items = (
            dict.values(value) if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
        )
        if not any(id(item) in self.masters for item in items):
            return stand_in(self.masters[id(value)]) if id(value) in self.masters else value
        if isinstance(value, dict):
            return {key: self._saved(item) for key, item in dict.items(value)}
        return type(value)(map(self._saved, value))


def _deep_copy(module: Any, memo: dict[int, Any]) -> nn.Module:
    """A master is copied in its weight's place, so a copy of the optimizer holds the copy's weights."""
    masters, model = masters_in(module), model_of(module)
    for master in masters:
        if id(master.param) not in memo:
            memo[id(master.param)] = copy.deepcopy(stand_in(master), memo)
    if not hasattr(type(module), "__deepcopy__"):
        make, arguments, state = module.__reduce_ex__(4)[:3]
        twin = memo[id(module)] = make(*arguments)
        twin.__setstate__(copy.deepcopy(dict(state) if type(state) is _State else state, memo))
        return twin
    memo[id(vars(module)[LINK])] = None
    if (hook := state_dict_hook(module)) is not None:
        memo[id(hook)] = hook
    twin = type(module).__deepcopy__(module, memo)
    _strip(vars(twin), vars(module))
    for param, copied in zip(module.parameters(), twin.parameters(), strict=False):
        if copied.dtype is not memo.get(id(param), copied).dtype:  # TorchScript copies by itself
            set_data(copied, memo[id(param)].data)
    if model is not None:
        link_model(twin, model.properties, model.output_dtype, is_copy=True)
    return twin
