"""Keeping a 16-bit model's `state_dict` in float32, and loading into its masters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from apex._torch import modes
from apex._torch.modules import STATE_DICT_HOOKS, own_buffers, own_parameters, register_load_hook
from apex._torch.tensors import is_dtensor
from apex._tracing import is_tracing
from apex.amp.levels import HALF_DTYPES
from apex.amp.model import averages
from apex.amp.state import process, warn
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master
from apex.optimizers.watching import alias_of


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters and buffers, under each of their names."""
    slots = own_parameters(module), own_buffers(module)
    return ((name, t) for name, t in itertools.chain(*(slot.items() for slot in slots)) if t is not None)


def state_dict_hook(module: nn.Module) -> O2StateDictHook | None:
    """The TorchScript exporter takes it off the module while it runs, so the process's record comes first."""
    hooks = vars(module).get(STATE_DICT_HOOKS[0], {}).values()
    return process.cast_modules.get(module) or next(
        (h for h in hooks if isinstance(h, O2StateDictHook)), None
    )


def masters_in(model: nn.Module) -> list[Master]:
    hooks = filter(None, map(state_dict_hook, model.modules()))
    return list(dict.fromkeys(master for hook in hooks for master in hook.masters.values()))


def without_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """Of a module's attributes, the tables of state dict hooks, with ours left out."""

    def is_ours(hook: Any) -> bool:
        hook = getattr(hook, "hook", hook)
        return isinstance(getattr(hook, "__self__", hook), O2StateDictHook)

    tables = {name: attributes[name] for name in STATE_DICT_HOOKS if name in attributes}
    return {name: type(t)((k, h) for k, h in t.items() if not is_ours(h)) for name, t in tables.items()}


def when_restored(module: nn.Module, callback: Callable[[nn.Module], None]) -> None:
    """For a part of a module that is being copied or unpickled: run `callback` once the module is whole."""
    attributes = vars(module)
    if "_modules" in attributes:
        return callback(module)
    earlier = attributes.get("__setstate__") or module.__setstate__

    def restore(state: dict[str, Any]) -> None:
        attributes.pop("__setstate__", None)
        earlier(state)
        callback(module)

    attributes["__setstate__"] = restore


class O2StateDictHook:
    """Holds a module's masters, saves them in place of its 16-bit weights, and loads into them.

    torch's TorchScript ONNX exporter knows this class by its name.
    """

    widens_all = True  # also the tensors that have no master
    prepared = 0  # coming calls for which a parent's `prepare` has done the work

    def __init__(self) -> None:
        self.masters: dict[Tensor, Master] = {}

    @classmethod
    def of(cls, module: nn.Module) -> O2StateDictHook:
        if (hook := state_dict_hook(module)) is None:
            nn.Module.register_state_dict_post_hook(module, hook := cls())
            nn.Module.register_state_dict_pre_hook(module, hook.prepare)
            register_load_hook(module, hook.load)
        with process.lock:
            process.cast_modules[module] = hook
        return hook

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only formats 1 and 2 pickle the hook."""
        self.masters = state["masters"]
        if state.get("owner") is not None:
            when_restored(state["owner"], self.of)  # type: ignore[arg-type]

    def prepare(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        """The outermost module gets all masters ready, so that `state_dict` has just one host sync."""
        if not (self.prepared or keep_vars or is_tracing()):
            parts = (part for _, part in module.named_modules(remove_duplicate=False))
            hooks = list(filter(None, map(state_dict_hook, parts)))
            master_weights.hand_out(masters := masters_in(module))
            averages.check_versions(masters)
            for hook in hooks:
                hook.prepared = 0
            for hook in hooks:
                hook.prepared += 1
        self.prepared = max(self.prepared - 1, 0)

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        with modes.without_function_modes():
            for name, tensor in own_tensors(module):
                entry, master = state_dict.get(prefix + name), self.masters.get(tensor)
                # With keep_vars=True the entry is the tensor itself, and tracers find weights by that.
                if entry is tensor or not isinstance(entry, Tensor) or entry.dtype not in HALF_DTYPES:
                    continue
                if master is None or is_tracing():
                    state_dict[prefix + name] = entry.float() if master or self._widens(tensor) else entry
                else:
                    if master.is_parked and master.seen is None:  # `prepare` did not come by
                        master_weights.hand_out([master])
                    state_dict[prefix + name] = alias_of(master).to(entry.device)

    def _widens(self, tensor: Tensor) -> bool:
        """What arrived in 16 bits stays so."""
        return self.widens_all or (bool(self.masters) and not isinstance(tensor, nn.Parameter))

    def load(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in own_tensors(module):
            master, entry = self.masters.get(tensor), state_dict.get(prefix + name)
            if master is not None and isinstance(entry, Tensor):
                if entry is tensor and is_dtensor(tensor):
                    warn(
                        "broadcast_from_rank0 writes into the sharded 16-bit weights, so their masters are "
                        "rounded too. Load the model before amp.initialize, or without that option."
                    )
                # Under ZeRO a model is saved without other ranks' masters, which the optimizer's state has.
                master_weights.load(master, entry, master.is_partitioned, into_model=not entry.is_meta)
