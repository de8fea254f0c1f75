"""torch's AveragedModel, whose `update_parameters` gets to read the masters."""

from __future__ import annotations

import copy
import gc
import sys
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from apex.amp.model.methods import WeakMethod
from apex.amp.model.state_dicts import masters_in
from apex.optimizers.masters import current_values

_references_without_instances: set[int] = set()


def serve(average: nn.Module) -> None:
    vars(average)["update_parameters"] = _FromMasters(average)


def serve_earlier_ones() -> None:
    """Each instance refers to its class, so the slow search is needed only when that count is a new one."""
    kinds = [AveragedModel, *AveragedModel.__subclasses__()]
    if (references := sum(map(sys.getrefcount, kinds))) not in _references_without_instances:
        if not (found := [other for other in gc.get_referrers(*kinds) if type(other) in kinds]):
            _references_without_instances.add(references)
        for average in found:
            serve(average)


class _FromMasters(WeakMethod):
    """An AveragedModel's weights are float32, and torch wants the model's to be so too."""

    def __init__(self, average: nn.Module) -> None:
        super().__init__(update_parameters, average)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _FromMasters, (self.__self__,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _FromMasters(copy.deepcopy(self.__self__, memo))


def update_parameters(average: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    view: Any = object.__new__(type(model))
    vars(view).update(vars(model))
    values = {master.param: current_values(master, copy=False) for master in masters_in(model)}
    vars(view)["parameters"] = lambda: (values.get(param, param) for param in model.parameters())
    return type(average).update_parameters(average, view, *args, **kwargs)
