"""The tensors through which a master stands in for its weight, and behaves as one with it.

A master, and each alias of it, catches up with the model before an op and passes the result on afterwards.
They get their class as they are made, and keep it.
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
from torch.overrides import TorchFunctionMode

from apex._nested import tensors_in
from apex._torch import modes
from apex._torch import tensors as torch_tensors
from apex._torch.dynamo import only_inlined_by_dynamo
from apex._torch.tensors import allow_foreach, is_dtensor, local_shard
from apex._torch.tracers import is_plain_eager, unobserved
from apex._tracing import never_compiled
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master, gradient, own_grad, stored_grad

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


# A master has its weight's `__dict__`, so its own two attributes are here, by its id.
_masters: dict[int, weakref.ref[Master]] = {}
_hashes: dict[int, int] = {}


class _Watched:
    """Mixed into a tensor's class. A saved or copied tensor is an ordinary one, with no tie to this model."""

    __slots__ = ()
    _amp_base: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_watched(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_ordinary(self), memo)


def _ordinary(tensor: Any) -> Tensor:
    master = master_of(tensor)
    with master_weights.unwatched():
        if master is not None and (master.shares_grad or not master.is_bound):  # it is saved as the weight
            plain, like = master_weights.current_values(master, copy=False), master.param
        else:
            plain, like = tensor.detach(), tensor
        if isinstance(tensor, nn.Parameter):
            plain = nn.Parameter(plain, like.requires_grad)
            plain.__class__ = type(plain) if master is None else vars(type(tensor))["_amp_base"]
    vars(plain).update({name: value for name, value in vars(tensor).items() if not name.startswith("_amp_")})
    return plain


class _MasterWeight(_Watched):
    """It is the same dict key as its model weight, by which torch's distributed checkpoints look it up."""

    __slots__ = ()

    def __hash__(self) -> int:
        return _hashes.get(id(self)) or id(self)

    def __eq__(self: Any, other: Any) -> Any:
        result = self.eq(other) if isinstance(other, Tensor) else Tensor.__eq__(self, other)
        if (master := master_of(self)) is not None and other is master.param:
            result.__class__ = _mixed(type(result), _SameWeight)
        return result

    @property
    def grad(self: Any) -> Tensor | None:
        master = master_of(self)
        with modes.without_function_modes():
            return own_grad(self) if master is None else gradient(master)

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        with modes.without_function_modes():
            if (master := master_of(self)) is not None and master.shares_grad:
                master.param.grad, value = value, None
            stored_grad.__set__(self, value)


class _SameWeight:
    __slots__ = ()
    __torch_function__ = nn.Parameter.__torch_function__

    def __bool__(self) -> bool:
        return True


def _mixed(base: Any, mixin: Any) -> Any:
    return _new_class(getattr(base, "_amp_base", base), mixin)


@functools.cache
def _new_class(base: Any, mixin: Any) -> Any:
    meta = type(base)
    # torch.testing compares only tensors of which one is an instance of the other's class.
    if mixin is _Watched:
        meta = type("Meta", (meta,), {"__instancecheck__": lambda _, value: isinstance(value, base)})
    mixed = meta(base.__name__, (mixin, base), {"_amp_base": base})
    if issubclass(mixin, _Watched) and is_dtensor(base):  # this method is no torch function
        mixed.to_local = lambda *args, **kwargs: _call_watched(base.to_local, args, kwargs)
    if issubclass(mixin, _Watched):
        allow_foreach(mixed)
    return mixed


def stand_in(master: Master) -> Tensor:
    """The master's tensor, with the class and the attributes of the weight."""
    if not isinstance(weight := master.weight, _MasterWeight):
        weight.__class__, weight.__dict__ = _mixed(type(master.param), _MasterWeight), vars(master.param)
        _masters[id(weight)] = weakref.ref(master)
        for table in (_masters, _hashes):
            weakref.finalize(weight, table.pop, id(weight), None)
    return weight


def master_of(tensor: Tensor) -> Master | None:
    """For a tensor in an optimizer's `param_groups`."""
    return None if (reference := _masters.get(id(tensor))) is None else reference()


def masters_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [reference and reference() for reference in map(_masters.get, map(id, tensors))]


def alias_of(master: Master) -> Tensor:
    """For a state dict, where a write has to reach the model."""
    with master_weights.unwatched():
        return _watch(master.weight.detach(), master)


def _watch(alias: Any, master: Master) -> Tensor:
    alias.__class__ = _mixed(type(alias), _Watched)
    alias._amp_master = weakref.ref(master)
    return alias


@never_compiled
def _call_watched(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    with modes.without_subclass_overrides():
        if func in _FREEZING and (master := master_of(args[0])) is not None:
            func(master.param, *args[1:], **kwargs)
        if func is Tensor.register_hook and (master := master_of(args[0])) and master.shares_grad:
            args = master.param, *args[1:]
        if name in _NEED_NO_VALUES and func not in _VALUE_PROPERTIES:
            return func(*args, **kwargs)
        with master_weights.lock:
            return _call_in_line(func, name, args, kwargs)


def _call_in_line(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    watched: list[tuple[Any, Master]] = [
        (tensor, master)
        for tensor in tensors_in((*args, *kwargs.values()))
        if isinstance(tensor, _Watched)
        and (reference := _masters.get(id(tensor)) or vars(tensor).get("_amp_master"))
        and (master := reference()) is not None
    ]
    if resting := list({master: None for _, master in watched if not master.stepping_thread}):
        with contextlib.nullcontext() if is_plain_eager() else unobserved():
            master_weights.take_edits(resting)
    result = func(*args, **kwargs)
    with unobserved() if resting and not is_plain_eager() else modes.without_function_modes():
        if resting and name not in ("__get__", "detach"):
            for master in resting:
                if master.weight.shape != master.param.shape:
                    master.param.data = master.weight.detach().to(master.param.dtype)
            master_weights.write_to_model(resting, bump_versions=False)
        if resting and name in _HAND_OUT_MEMORY:
            master_weights.expose(resting)
            if name in ("numpy", "__array__"):  # compiled code does not look for writes
                weakref.finalize(result, master_weights.show_edits, resting).atexit = False
        for alias in tensors_in([result]):
            for source, master in () if isinstance(alias, _Watched) else watched:
                if is_dtensor(alias) == is_dtensor(source) and _overlap(alias, source):
                    _watch(alias, master)
                    break
    return result


def _overlap(first: Tensor, second: Tensor) -> bool:
    return torch_tensors.shares_memory(local_shard(first), local_shard(second))


def bind(master: Master) -> Tensor:
    """Make a master fit for an optimizer's `param_groups`. That changes its hash."""
    if not master.is_bound:
        master_weights.show_edits([master])
        master.is_parked = False
        with master_weights.unwatched():
            master_weights.follow_model([master])
        master.is_bound = True
        _hashes[id(stand_in(master))] = id(master.param)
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


class _ModelInStep(TorchFunctionMode):
    """While the masters are the truth, it is the model's weights that catch up and pass their results on."""

    def __init__(self, masters: Sequence[Master]) -> None:
        self.by_memory = {_memory_of(master.param): master for master in masters}

    @only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (
            func.__name__ in _NEED_NO_VALUES and func != _data.__set__
        ):
            return func(*args, **kwargs)
        with modes.without_subclass_overrides():
            found = (self.by_memory.get(_memory_of(t)) for t in tensors_in((*args, *kwargs.values())))
            masters = list({master: None for master in found if master and master.stepping_thread})
        if not masters:
            return func(*args, **kwargs)
        master_weights.write_to_model(masters, bump_versions=False)
        result = func(*args, **kwargs)
        master_weights.take_edits(masters)
        self.by_memory |= {_memory_of(master.param): master for master in masters}
        return result


def _memory_of(tensor: Tensor) -> Any:
    try:
        return local_shard(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
        return None


@contextlib.contextmanager
def stepping(masters: Sequence[Master], optimizer: Any) -> Iterator[None]:
    """Around a step that knows nothing of masters, and may write to them by any means."""
    masters = [master for master in masters if not master.stepping_thread]
    is_stock = type(optimizer).step.__module__.startswith(("torch.optim", "apex.optimizers"))
    _start(masters)
    try:
        with modes.without_subclass_overrides() if is_stock else _ModelInStep(masters):
            yield
    finally:
        _finish(masters)


@contextlib.contextmanager
def paused(masters: Sequence[Master]) -> Iterator[None]:
    """Around a closure, which runs the model on the weights that the optimizer is trying."""
    masters = [master for master in masters if master.stepping_thread]
    _finish(masters)
    try:
        with modes.with_overrides():
            yield
    finally:
        _start(masters)


def _start(masters: Sequence[Master]) -> None:
    if masters:
        with master_weights.lock:
            master_weights.take_edits(masters)
            for master in masters:
                master.stepping_thread, master.displaced = threading.get_ident(), None


def _finish(masters: Sequence[Master]) -> None:
    if masters:
        with master_weights.unwatched():
            for master in masters:
                master.stepping_thread = 0
            master_weights.write_to_model(masters)
            master_weights.expose([m for m in masters if m.seen is None and master_weights.has_alias(m)])
