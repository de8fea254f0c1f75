"""Master weights: the tie between a 16-bit weight and the float32 tensor that an optimizer updates.

One rule makes the two a single weight: where the model's element is not its master's, rounded, the model has
been edited and is right. That needs no record and no host sync, but an edit of a master must reach the model
before the rule is applied. `watching.py` sees to that; memory that has been handed out beyond its sight is
compared with a snapshot instead.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex import kernels
from apex._torch import modes
from apex._torch.tensors import is_dtensor, local_shard, set_data, tensors_on, version
from apex._tracing import is_capturing_graph

stored_grad: Any = Tensor.grad
own_grad = stored_grad.__get__
SAVED_MASTER = "master_weight"  # in an optimizer's state dict, beside a parameter's other state
# A thread that only reads a weight also brings its two copies in line, which must not cross an update.
lock = threading.RLock()


class Master:
    version_at_load = writes = 0  # of `param`, and how often it has got its values from the master
    is_bound = False  # to an optimizer
    shares_grad = False  # its gradient is `param.grad`, as under amp
    is_parked = False  # kept in host memory while nobody looks at it
    is_partitioned = False  # only one rank has it, under ZeRO
    stepping_thread = 0  # in which an optimizer is writing `weight`, the truth for now
    seen: Tensor | None = None  # `weight` as last rounded, while others can write to it unseen
    displaced: Tensor | None = None  # `weight` before an edit of the model that may yet be undone

    def __init__(self, param: Tensor, values: Tensor) -> None:
        self.param = param
        self.weight: Tensor = nn.Parameter(values.data.to(torch.float32, copy=True))
        self.version_at_load = version(param)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("param", "weight", "is_parked", "seen", "displaced")}


def spend(params: Iterable[Tensor]) -> None:
    """A step has used their gradients. Those can still be read, but count again only once written."""
    for param in params:
        if (grad := param.grad) is not None:
            grad._amp_spent = version(grad)  # type: ignore[attr-defined]


def is_spent(grad: Tensor) -> bool:
    return (spent_at := getattr(grad, "_amp_spent", None)) is not None and spent_at == version(grad)


def gradient(master: Master) -> Tensor | None:
    """Under amp, the one of a weight and its master. Function modes and subclass overrides have to be off."""
    param, grad, own = master.param, master.param.grad, own_grad(master.weight)
    if not master.shares_grad:
        return own
    if param.grad_dtype is not None:  # a scaled backward pass has it
        return None
    if grad is not None and hasattr(grad, "_amp_spent") and is_spent(grad):
        grad = None
    if own is not None:  # a loss has used the master itself
        stored_grad.__set__(master.weight, None)
        grad = param.grad = own if grad is None else own + grad
    if grad is not None and grad.dtype is not torch.float32:
        grad = param.grad = grad.float()
    return grad


def hide_wide_gradients(params: Iterable[Tensor]) -> Callable[[], None]:
    """From code of torch's that wants a gradient in its weight's dtype. Returns what puts them back."""
    with modes.without_function_modes():
        hidden = [
            (p, p.grad) for p in params if p.is_leaf and p.grad is not None and p.grad.dtype is not p.dtype
        ]
        for param, _ in hidden:
            param.grad = None

    def put_back() -> None:
        for param, grad in hidden:
            param.grad = grad

    return put_back


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own work on weights, which no mode or subclass is to see."""
    with lock, modes.without_function_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _params(masters: Sequence[Master]) -> list[Tensor]:
    return [local_shard(master.param) for master in masters]


def _weights(masters: Sequence[Master]) -> list[Tensor]:
    return [local_shard(master.weight) for master in masters]


def _unversioned(params: list[Tensor]) -> list[Tensor]:
    """Like any write through `.data`, ours must not fail a backward pass that is still to come."""
    return [param.data for param in params]


def follow_model(masters: Sequence[Master]) -> None:
    """Bring each master to the device and shape that its weight has now."""
    for master in masters:
        param, weight = master.param, master.weight
        if weight.shape != param.shape:
            stored_grad.__set__(weight, None)
            weight.data = param.detach().float()
            master.seen = master.displaced = None
        elif weight.device != param.device:
            _move(master, param.device)


def _move(master: Master, device: torch.device) -> None:
    weight, non_blocking = master.weight, device.type != "cpu"
    master.seen, master.displaced = (
        tensor if tensor is None else tensor.to(device, non_blocking=non_blocking)
        for tensor in (master.seen, master.displaced)
    )
    values, grad = weight.detach().to(device, non_blocking=non_blocking), own_grad(weight)
    if master.is_bound:
        stored_grad.__set__(weight, None)
        set_data(weight, values)
        stored_grad.__set__(weight, grad if grad is None else grad.to(device))
    else:
        master.weight = nn.Parameter(values)


def follow_ties(masters: Sequence[Master]) -> bool:
    """Weights that point at one tensor get masters that do. Returns whether there are any."""
    firsts: dict[tuple[int, int], Master] = {}
    taken, are_tied = set(), False
    for master in masters:
        param, weight = master.param, master.weight
        if is_dtensor(param) or not param.data_ptr():
            continue
        if (first := firsts.setdefault((param.data_ptr(), param.numel()), master)) is not master:
            weight.data, are_tied = first.weight.as_strided(param.shape, param.stride()), True
        elif weight.data_ptr() in taken:
            weight.data = weight.clone()
        taken.add(weight.data_ptr())
    return are_tied


def park(masters: Sequence[Master]) -> None:
    """In a model without an optimizer a master matters only to checkpoints and exports: off the device."""
    for master in masters:
        master.is_parked = True
        if not master.weight.is_meta:
            _move(master, torch.device("cpu"))


def show_edits(masters: Sequence[Master]) -> None:
    """Show the model what has been written to memory that `expose` handed out."""
    exposed = [master for master in masters if master.seen is not None]
    if not exposed or is_capturing_graph():  # a replay would write to snapshots that are gone
        return
    with unwatched():
        follow_model(exposed := [master for master in exposed if not master.stepping_thread])
        snapshots = {master: seen for master in exposed if (seen := master.seen) is not None}
        exposed = list(snapshots)
        kernels.show_edits(_unversioned(_params(exposed)), _weights(exposed), list(snapshots.values()))
        for master in exposed:
            if not has_alias(master):
                master.seen = None
                if master.is_parked:
                    park([master])


def has_alias(master: Master) -> bool:
    return tensors_on(local_shard(master.weight).untyped_storage()) > 1


def expose(masters: Sequence[Master]) -> None:
    """From now on others may write to these masters unseen. They must be in step with the model."""
    with unwatched():
        for master in masters:
            if master.seen is None:
                master.seen = torch.empty_like(local_shard(master.param))
        kernels.scale(_weights(masters), [master.seen for master in masters], 1.0)  # type: ignore[misc]


def take_edits(masters: Sequence[Master]) -> None:
    """Bring the model's edits into the masters. Elements that were not edited keep their low bits."""
    with unwatched():
        show_edits(masters)
        follow_model(masters)
        for master in masters:
            if master.displaced is not None:
                _restore_displaced(master, master.displaced)
        kernels.take_edits(_params(masters), _weights(masters))
        _renew_snapshots(masters)


def _restore_displaced(master: Master, displaced: Tensor) -> None:
    param, weight = local_shard(master.param), local_shard(master.weight)
    is_undone = (weight.to(param.dtype) != param) & (displaced.to(param.dtype) == param)
    weight.copy_(torch.where(is_undone, displaced, weight))


def write_to_model(masters: Sequence[Master], bump_versions: bool = True) -> None:
    with unwatched():
        params = _params(masters)
        kernels.scale(_weights(masters), params if bump_versions else _unversioned(params), 1.0)
        for master in masters:
            master.writes += 1
        _renew_snapshots(masters)


def _renew_snapshots(masters: Sequence[Master]) -> None:
    if (exposed := [master for master in masters if master.seen is not None]) and not is_capturing_graph():
        expose(exposed)


def before_fused_update(masters: Sequence[Master]) -> None:
    """What `take_edits` does beyond the comparison that an update kernel makes as it passes."""
    if unsettled := [m for m in masters if m.seen is not None or m.displaced is not None]:
        take_edits(unsettled)
        for master in unsettled:
            master.displaced = None


after_fused_update = _renew_snapshots


def edited_in_model(masters: Sequence[Master]) -> list[Master]:
    """Those that the model differs from, for one host sync."""
    with unwatched():
        show_edits(masters := [master for master in masters if not master.stepping_thread])
        follow_model(masters)
        params = _params(masters)
        differences = [torch.empty_like(param) for param in params]
        kernels.scale(_weights(masters), differences, 1.0)
        kernels.axpby(1.0, differences, -1.0, params, differences)
        largest = kernels.max_norms(differences).tolist()
    return [master for master, difference in zip(masters, largest, strict=True) if difference > 0]


def hand_out(masters: Sequence[Master]) -> None:
    """Get masters ready to stand in a state dict."""
    masters = [master for master in masters if not master.param.is_meta]
    with unwatched():
        # An average that is swapped in for a checkpoint will be swapped out again.
        earlier = [
            (m, local_shard(m.weight).clone()) for m in edited_in_model(masters) if m.displaced is None
        ]
        take_edits([master for master in masters if not master.stepping_thread])
        for master, values in earlier:
            master.displaced = values
        expose([master for master in masters if master.is_parked or is_dtensor(master.param)])


def current_values(master: Master, copy: bool = True) -> Tensor:
    """The weight in float32, on its device. With `copy`, the master stays as it is."""
    show_edits([master])
    with unwatched():
        if master.weight.shape != master.param.shape:
            return master.param.detach().float()
        values = master.weight.detach().to(master.param.device, copy=copy or master.displaced is not None)
        if not (master.stepping_thread or values.is_meta):
            kernels.take_edits(_params([master]), [local_shard(values)])
        return values


def load(master: Master, values: Tensor, may_be_rounded: bool = False, into_model: bool = False) -> None:
    """Without `into_model` the values count only where the model has them too, or gets them next."""
    if values.shape == master.weight.shape:
        with unwatched():
            if may_be_rounded:
                values = values.to(master.weight)
                values = master.weight.where(master.weight.to(master.param.dtype) == values, values)
            master.weight.copy_(values)
            if into_model:
                master.param.data.copy_(master.weight)
            master.displaced, master.version_at_load = None, version(master.param)
