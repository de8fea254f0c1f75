"""Tensor classes through which a master and its 16-bit weight behave as one weight.

Of the two, the one that is not the truth just now is watched: the master between steps, and the model's
weight during a step. It catches up before each op on it, and passes the result on afterwards.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private, kernels
from apex._nested import tensors_in
from apex._torch_private import local_shard, without_subclass_overrides
from apex._tracing import never_compiled
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master, stored_grad

_data: Any = Tensor.data
_VALUE_PROPERTIES = (
    _data.__set__,
    *(getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH")),
)
_FREEZING = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_NEED_NO_VALUES = frozenset((
    "__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "element_size", "is_contiguous",
    "is_complex", "is_floating_point", "requires_grad_", "register_hook",
    "empty_like", "zeros_like", "ones_like",
))  # fmt: skip
_HAND_OUT_MEMORY = frozenset((
    "__set__", "set_", "numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage",
    "to_local",
))  # fmt: skip


class Tied:
    """Mixed into a tensor's class. A saved or copied tensor is an ordinary one, with no tie to this model."""

    __slots__ = ()
    base: Any
    _amp_master: weakref.ref[Master]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_ordinary(self), memo)


def _ordinary(tensor: Any) -> Tensor:
    with without_subclass_overrides():
        plain = tensor.detach()
        if isinstance(tensor, nn.Parameter) and "_amp_alias" not in vars(tensor):
            plain = nn.Parameter(plain, tensor.requires_grad)
    vars(plain).update({name: value for name, value in vars(tensor).items() if not name.startswith("_amp_")})
    return plain


@functools.cache
def _mixed(base: Any, mixin: Any) -> type:
    mixed = type(base)(base.__name__, (mixin, base), {"base": base})
    if issubclass(mixin, _Watched) and _torch_private.is_dtensor(base):  # this method is no torch function
        mixed.to_local = lambda *args, **kwargs: _call_watched(base.to_local, args, kwargs)
    if issubclass(mixin, MasterWeight):
        _torch_private.allow_foreach(mixed)
    return mixed


def tie(tensor: Any, mixin: type, master: Master) -> None:
    base: Any = tensor.base if isinstance(tensor, Tied) else type(tensor)
    tensor.__class__ = _mixed(base, mixin)
    tensor._amp_master = weakref.ref(master)


def untie(tensor: Any) -> None:
    if isinstance(tensor, Tied):
        del tensor._amp_master
        tensor.__class__ = tensor.base


def master_of(tensor: Tensor) -> Master | None:
    """For a tensor in an optimizer's `param_groups`."""
    master = tensor._amp_master() if isinstance(tensor, MasterWeight) else None
    return master if master is not None and master.weight is tensor else None


class MasterWeight(Tied):
    """It is the same dict key as its model weight, by which torch's distributed checkpoints look it up.

    Its float32 gradient is made only if somebody reads `.grad`: a fused step takes the scaled one.
    """

    __slots__ = ()

    def __hash__(self) -> int:
        return self.__dict__.get("_amp_hash") or id(self)

    def __eq__(self: Any, other: Any) -> Any:
        result = self.eq(other) if isinstance(other, Tensor) else Tensor.__eq__(self, other)
        if (master := master_of(self)) is not None and other is master.param:
            tie(result, _SameWeight, master)
        return result

    @property
    def grad(self: Any) -> Tensor | None:
        with without_subclass_overrides():
            master = master_of(self)
            if master is not None and master.noted_grad is not None and master.param.grad is None:
                self.grad = master.noted_grad = None  # the script has dropped the model's
            elif master is not None and master.scaled_grad is not None:
                values, factor = master.scaled_grad
                with master_weights.unwatched():
                    master.scaled_grad = None
                    master_weights.follow_model([master])
                    unscaled = torch.empty_like(self, dtype=torch.float32)
                    kernels.scale([values], [unscaled], factor)
                self.grad = unscaled
            return stored_grad.__get__(self)

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        with without_subclass_overrides():
            if (master := master_of(self)) is not None:
                master.scaled_grad = None
                if value is not None and master.param.grad is None:  # it owes nothing to the model's
                    master.noted_grad = None
            stored_grad.__set__(self, value)


class _SameWeight(Tied):
    __slots__ = ()
    __torch_function__ = nn.Parameter.__torch_function__

    def __bool__(self) -> bool:
        return True


class _Watched(Tied):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_watched(func, args, kwargs or {})


class _WatchedMaster(_Watched, MasterWeight):
    __slots__ = ()


class _WatchedModel(_Watched):
    __slots__ = ()


@never_compiled
def _call_watched(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    with without_subclass_overrides():
        if func in _FREEZING and (master := master_of(args[0])) is not None:
            func(master.param, *args[1:], **kwargs)
        if name in _NEED_NO_VALUES and func not in _VALUE_PROPERTIES:
            return func(*args, **kwargs)
        with master_weights.lock:
            return _call_in_line(func, name, args, kwargs)


def _call_in_line(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    watched: list[tuple[Any, Master]] = [
        (tensor, master)
        for tensor in tensors_in((*args, *kwargs.values()))
        if isinstance(tensor, _Watched)
        and (master := tensor._amp_master()) is not None
        and master.stepping_thread == (threading.get_ident() if isinstance(tensor, _WatchedModel) else 0)
    ]
    masters = list(dict.fromkeys(master for _, master in watched))
    resting, stepping = ([m for m in masters if bool(m.stepping_thread) == flag] for flag in (False, True))
    _pass_on(to_master=resting, to_model=stepping)
    result = func(*args, **kwargs)
    if name != "__get__":
        for master in resting:
            if master.weight.shape != master.param.shape:
                master.param.data = master.weight.detach().to(master.param.dtype)
        _pass_on(to_master=stepping, to_model=resting)
    if name in _HAND_OUT_MEMORY:
        master_weights.expose(resting)
    _watch_aliases(result, watched)
    return result


def _pass_on(to_master: list[Master], to_model: list[Master]) -> None:
    if to_master:
        master_weights.take_edits(to_master)
    if to_model:
        master_weights.write_to_model(to_model, bump_versions=False)


def _watch_aliases(result: Any, watched: list[tuple[Any, Master]]) -> None:
    for alias in tensors_in([result]):
        for source, master in () if isinstance(alias, Tied) else watched:
            if _torch_private.shares_memory(local_shard(alias), local_shard(source)):
                if _torch_private.is_dtensor(alias) == _torch_private.is_dtensor(source):
                    alias.__class__ = type(source)
                    vars(alias).update(_amp_master=weakref.ref(master), _amp_alias=True)
                break


def bind(master: Master) -> Tensor:
    """Make a master fit for an optimizer's `param_groups`. That changes its hash."""
    if not master.is_bound:
        master_weights.show_edits([master])
        master.is_parked = master.is_copy = False
        with master_weights.unwatched():
            master_weights.follow_model([master])
        master.is_bound = True
        vars(master.weight)["_amp_hash"] = id(master.param)
        tie(master.weight, _WatchedMaster, master)
    return master.weight


def replace_by_master(optimizer: Any, params: list[Tensor], index: int, master: Master) -> None:
    """Put a master in the place of `params[index]`, which is one of the optimizer's lists, with its state."""
    state = optimizer.state.pop(params[index], None)
    params[index] = bind(master)
    if state is not None:
        optimizer.state[master.weight] = {
            key: value.float() if isinstance(value, Tensor) and value.dtype is master.param.dtype else value
            for key, value in state.items()
        }


@contextlib.contextmanager
def stepping(masters: Sequence[Master]) -> Iterator[None]:
    """Around a step that knows nothing of masters, and may write to them by any means."""
    masters = [master for master in masters if not (master.stepping_thread or master.is_borrowed)]
    _start(masters)
    try:
        yield
    finally:
        _finish(masters)


@contextlib.contextmanager
def paused(masters: Sequence[Master]) -> Iterator[None]:
    """Around a closure, which runs the model on the weights that the optimizer is trying."""
    masters = [master for master in masters if master.stepping_thread]
    _finish(masters)
    try:
        yield
    finally:
        _start(masters)


def _start(masters: Sequence[Master]) -> None:
    if masters:
        with master_weights.lock:
            master_weights.take_edits(masters)
            for master in masters:
                master.stepping_thread, master.displaced = threading.get_ident(), None
                tie(master.weight, MasterWeight, master)
                tie(master.param, _WatchedModel, master)


def _finish(masters: Sequence[Master]) -> None:
    if masters:
        with master_weights.lock:
            for master in masters:
                untie(master.param)
                tie(master.weight, _WatchedMaster, master)
                master.stepping_thread = 0
            with master_weights.unwatched():
                master_weights.write_to_model(masters)
                master_weights.expose([m for m in masters if m.seen is None and master_weights.has_alias(m)])
