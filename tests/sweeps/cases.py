"""The calls that both sweeps make: torch's OpInfo samples, in each spelling and with each mix of dtypes.

Importing OpInfo freezes torch.backends' flags, so a sweep has a process to itself.
"""

import argparse
import collections
import dataclasses
import functools
import operator
import random
import re
import sys
import warnings
from collections.abc import Callable

import torch
from more_ops import MORE_OPS
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree
from tqdm import tqdm

warnings.simplefilter("ignore")
# OpInfo seeds its random ops and rewinds the generator, which would hide that they are random.
opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in (*opinfo.op_db, *MORE_OPS) if torch.float32 in op.supported_dtypes("cpu")}
_UNINITIALISED = re.compile("empty|resize")


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. `narrow` says which of its float32 tensors are to be 16-bit; a `dtype=` follows the first."""

    op: str
    spelling: str
    sample: str
    function: Callable
    arguments: tuple  # args and kwargs
    narrow: tuple[bool, ...] = ()
    changes_arguments: bool = True

    def __str__(self):
        return f"{self.spelling} {self.sample} " + ",".join("16" if n else "32" for n in self.narrow)

    @functools.cached_property
    def operands(self):
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if _is_operand(leaf)]

    @property
    def writes(self):
        return self.spelling.endswith(("_", "="))

    def __call__(self, operands, dtype=torch.float32, zero=0):
        """The tensors that the call gives or writes. A traced `zero` keeps integers from being constants."""
        given = iter(operands)

        def place(leaf):
            if leaf is torch.float32 and all(self.narrow[:1]):
                return dtype
            if _is_operand(leaf):
                leaf = next(given)
            elif self.sample in ("integers", "size", "mask") and isinstance(leaf, torch.Tensor):
                leaf = (leaf + zero).to(leaf.dtype)
            return leaf.clone() if isinstance(leaf, torch.Tensor) and self.changes_arguments else leaf

        args, kwargs = pytree.tree_map(place, self.arguments)
        result = self.function(*args, **kwargs)
        result = kwargs.get("out", args[0]) if self.writes else result
        return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]

    @functools.cached_property
    def has_fixed_values(self):
        state = _random_state()
        self(self.operands)
        return torch.equal(state, _random_state()) and not _UNINITIALISED.search(self.op)

    def mixes(self):
        """All operands in 16 bits, then each one alone in float32, and alone in 16 bits."""
        places = range(len(self.operands))
        odd_ones = sorted({*places[:5], *places[-1:]})
        mixes = [tuple(True for _ in places)]
        mixes += [tuple((i == odd) is alone for i in places) for alone in (False, True) for odd in odd_ones]
        dense = [x.layout is torch.strided for x in self.operands]  # amp makes no sparse tensor 16-bit
        mixes = [tuple(map(operator.and_, mix, dense)) for mix in mixes]
        mixes = [mix for mix in dict.fromkeys(mixes) if any(mix) or not places]
        return [dataclasses.replace(self, narrow=mix) for mix in mixes]


def _random_state():
    return torch.cat([torch.get_rng_state(), *torch.cuda.get_rng_state_all()])


def _is_operand(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.dtype is torch.float32


def on_device(tree, device):
    def move(leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device) if _is_operand(leaf) or leaf.dim() else leaf
        return device if isinstance(leaf, (str, torch.device)) and str(leaf) in ("cpu", "cuda") else leaf

    return pytree.tree_map(move, tree)


def rounded(tensor):
    """To values that both 16-bit types hold, so that every run starts from the same numbers."""
    return tensor.detach().bfloat16().half().float()


def cases_of(name, most_samples, device="cpu"):
    """The calls of an op that run in float32."""
    for sample, arguments in _samples(OPS[name], most_samples):
        arguments = on_device(pytree.tree_map_only(_is_operand, rounded, arguments), device)
        for spelling, function in _spellings(OPS[name]):
            case = Case(name, spelling, sample, function, arguments)
            results = attempt(case, case.operands)
            if isinstance(results, Exception) or not results:
                continue
            if not case.writes or results[0].shape == arguments[0][0].shape:  # addbmm_ resizes
                yield case
                if function is OPS[name].op and OPS[name].supports_out and not arguments[1].get("dtype"):
                    yield from _with_out(case, results)


def _with_out(case, results):
    out = tuple(torch.zeros_like(result) for result in results)
    arguments = case.arguments[0], case.arguments[1] | {"out": out if len(out) > 1 else out[0]}
    case = dataclasses.replace(case, spelling=f"{case.spelling} out=", arguments=arguments)
    if not isinstance(attempt(case, case.operands), Exception):
        yield case


def _spellings(op):
    found = {}
    for source in (op, *op.aliases):
        found.setdefault(source.op, source.name)
        found.setdefault(source.method_variant, f"x.{source.name}")
        found.setdefault(source.inplace_variant, f"x.{source.name}_")
    found.setdefault(op.operator_variant, f"operator.{op.name}")
    found.setdefault(op.inplace_operator_variant, f"operator.{op.name}_")
    return [(spelling, function) for function, spelling in found.items() if function is not None]


def _samples(op, most):
    """Those that differ most in kind: each next one has the most traits that none before it had."""
    torch.manual_seed(0)
    samples = {}
    for index, sample in enumerate(op.sample_inputs("cpu", torch.float32)):
        arguments = (sample.input, *sample.args), sample.kwargs
        if all(t.numel() for t in pytree.tree_leaves(arguments) if isinstance(t, torch.Tensor)):
            samples[f"#{index}"] = arguments
    traits = {name: set(_traits(arguments)) for name, arguments in samples.items()}
    seen = set()
    for _ in range(min(most, len(samples))):
        name = max(traits, key=lambda name: (len(traits[name] - seen), _rank(samples[name][0][0]) > 0))
        if traits[name] <= seen:
            break
        seen |= traits[name]
        yield name, samples[name]
    if isinstance(op, opinfo.BinaryUfuncInfo) and samples:
        x, y = next((args[:2] for args, _ in samples.values() if _rank(args[0]) and _rank(args[1])), (1, 1))
        if isinstance(x, torch.Tensor):
            yield "0-dim", ((x, y.flatten()[0]), {})
            yield "scalar", ((x, 1.5), {})
            yield "scalar first", ((1.5, x), {})
            yield "integers", ((x, y.abs().long() + 1), {})
            yield "size", ((x, torch.tensor(2)), {})  # as a tracer gives it
            yield "mask", ((x, y == y), {})


def _rank(value):
    return value.dim() if isinstance(value, torch.Tensor) else 0


def _traits(arguments):
    for path, leaf in pytree.tree_leaves_with_path(arguments):
        if isinstance(leaf, torch.Tensor):
            yield from [(path[:2], leaf.dtype, leaf.dim() > 0), (path[:2], leaf.dim() > 1), leaf.dim() > 0]
        elif isinstance(leaf, (bool, str, torch.dtype)) or leaf is None:
            yield path[:2], str(leaf)
        else:
            yield path[:2], type(leaf), isinstance(leaf, (int, float)) and leaf == 0


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def error_of(actual, expected, dtype):
    """The largest error among the tensors, each against its largest value, or 1 if that is smaller.

    Values that `dtype` cannot hold do not count.
    """
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return float("inf")
    worst = 0.0
    for got, wanted in zip(map(_plain, actual), map(_plain, expected), strict=True):
        if (finite := wanted.abs() < torch.finfo(dtype).max).any():
            errors = (got - wanted)[finite].abs().nan_to_num(nan=float("inf"), posinf=float("inf"))
            worst = max(worst, errors.max().item() / max(wanted[finite].abs().max().item(), 1))
    return worst


def _plain(tensor):
    tensor = tensor.detach().to_dense().cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def summary_of(error):
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def parser(description, samples):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ops", nargs="*", metavar="OP", help="names in OpInfo; all by default")
    parser.add_argument("--sample", type=int, metavar="N", help="and so many ops drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=samples, help="the most inputs for one op")
    return parser


def chosen_ops(options):
    if unknown := set(options.ops) - set(OPS):
        sys.exit(f"OpInfo has no {', '.join(sorted(unknown))}.")
    drawn = random.Random(options.seed).sample(sorted(OPS), options.sample or 0)
    return list(dict.fromkeys(options.ops + drawn)) or list(OPS)


def report(sweep, options):
    """Print the faults as they come. `sweep` gives (op, setting, case, fault or None) for each run."""
    runs, faults = collections.Counter(), collections.Counter()
    for op, setting, case, fault in (
        r for name in tqdm(chosen_ops(options), disable=None) for r in sweep(name)
    ):
        runs[op] += 1
        if fault:
            faults[op] += 1
            print(f"{op} | {setting} | {case} | {fault}", flush=True)
    print(f"{runs.total()} runs of {len(runs)} ops, {faults.total()} faults", *faults)
    sys.exit(bool(faults) or not runs)
