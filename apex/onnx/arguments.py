"""Check the arguments that `convert` and `export_onnx` share, before any slow work."""

import math
import numbers
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from apex.onnx.arrays import Arrays
from apex.onnx.job import EVERY_OUTPUT, Options
from apex.onnx.measures import MEASURES

Function = Callable[[Arrays, Arrays, Arrays], float]
Metric = str | Function | Sequence[str] | Mapping[str, str | Function] | None
Tolerance = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Arguments:
    options: Options
    functions: Mapping[str, Function]  # by output. They cannot follow the options into another process.

    def call_metric(self, key: str, inputs: Arrays, expected: Arrays, actual: Arrays) -> float:
        result = self.functions[key](inputs, expected, actual)
        try:
            error = float(result)
        except (TypeError, ValueError):
            raise TypeError(f"metric must return one number, the error, not {result!r:.80}.") from None
        return math.inf if math.isnan(error) else abs(error)


def checked(
    precision: str,
    io: str,
    metric: Metric,
    tolerance: Tolerance,
    provider: str | None,
    provider_options: Mapping[str, Any] | None,
    verify: bool,
) -> Arguments:
    if io not in ("fp32", "fp16"):
        raise ValueError(f"io must be 'fp32' or 'fp16', not {io!r}.")
    if not isinstance(provider, str | None):
        raise TypeError(f"provider must be a name such as 'webgpu' or 'cuda', not {provider!r}.")
    if not isinstance(provider_options, Mapping | None):
        raise TypeError(
            f"provider_options must be a dict such as {{'device_id': 1}}, not {provider_options!r}."
        )
    if provider_options and not provider:
        raise ValueError("Provider options need a provider: name the one that they are for.")
    settings = {
        str(key): str(int(value) if isinstance(value, bool) else value)
        for key, value in (provider_options or {}).items()
    }
    metrics = _by_output(metric)
    functions = {output: _function(given) for output, given in metrics.items() if not _is_measure(given)}
    names = {output: given if isinstance(given, str) else "metric" for output, given in metrics.items()}
    options = Options(precision, io, names, _tolerances(tolerance), provider, settings, verify)
    return Arguments(options, functions)


def _tolerances(tolerance: Tolerance) -> dict[str, float]:
    given = (
        {}
        if tolerance is None
        else tolerance
        if isinstance(tolerance, Mapping)
        else {EVERY_OUTPUT: tolerance}
    )
    for value in given.values():
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"tolerance must be a number such as 2e-2, not {value!r}.")
        if not 0 < value < math.inf:
            raise ValueError(f"tolerance must be positive and finite, such as 2e-2, not {value!r}.")
    return {output: float(value) for output, value in given.items()}


def _by_output(metric: Metric) -> dict[str, Any]:
    if metric is None or isinstance(metric, Mapping):
        return dict(metric or {})
    found: dict[str, Any] = {}
    for given in metric if isinstance(metric, list | tuple) else [metric]:
        output, _, name = given.rpartition("=") if isinstance(given, str) else (EVERY_OUTPUT, "", given)
        if found.setdefault(output, name) != name:
            raise ValueError(
                f"There are two metrics for {repr(output) if output else 'every output'}: {found[output]} "
                f"and {name}. Give each its own output, as OUTPUT=NAME."
            )
    return found


def _is_measure(given: object) -> bool:
    return isinstance(given, str) and given in MEASURES


def _function(given: Any) -> Function:
    if isinstance(given, str):
        if ":" not in given:
            raise ValueError(
                f"There is no metric {given!r}. Choose from {', '.join(MEASURES)}, or name a function of "
                "your own as package.module:function."
            )
        try:
            given = pkgutil.resolve_name(given)
        except (AttributeError, ImportError, SyntaxError, ValueError) as error:
            raise ValueError(
                f"The metric {given!r} cannot be imported ({error}). Write it as package.module:function, "
                "for a module that is installed or in the current folder."
            ) from None
    if not callable(given):
        raise TypeError(f"metric must be a name, or a function of (inputs, expected, actual), not {given!r}.")
    return given
