"""Whatever runs in float32 runs at O1 and O4, forward and backward, and about as exactly as under autocast.

At O2 and O5, whatever runs on 16-bit operands alone also runs when one of them is a float32 buffer.
"""

import re

import cases
import torch
from cases import attempt, error_of
from torch import nn

from apex import amp
from apex.amp import wrap

DTYPES = {"O1": torch.float16, "O2": torch.float16, "O4": torch.bfloat16, "O5": torch.bfloat16}
REFUSALS = re.compile("binary_cross_entropy and BCELoss are unsafe|cannot work in place on a 16-bit tensor")
# Private ops, which no list names, and functions that no mode sees. They must run where autocast does.
OUT_OF_REACH = re.compile(r"_[a-z]|torch\.ops\.|signal\.windows\.|weight_norm")
# The CPU's autocast widens these for want of kernels that torch now has.
SAFE_IN_16_BITS = re.compile(r"pool|\.pad\.")


class Model(nn.Linear):
    """Its buffer is what makes amp watch a 16-bit model's ops."""

    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("table", torch.ones(1))

    def forward(self, call):
        return call()


def run(case, dtype, backward, around=lambda call: call()):
    """The results, and then the gradients."""
    narrow = case.narrow or [False] * len(case.operands)
    operands = [x.to(dtype if n else x.dtype, copy=True) for x, n in zip(case.operands, narrow, strict=True)]
    operands = [x.requires_grad_(backward) for x in operands]
    results = around(lambda: case(operands, dtype))
    if backward:
        tracked = [y for y in results if y.requires_grad]
        seeds = [
            (torch.arange(y.numel(), device=y.device) % 5 / 4).view(y.shape).to(y.dtype) for y in tracked
        ]
        results += torch.autograd.grad(tracked, operands, seeds, materialize_grads=True)
    return results


def runs_of(name, options):
    """Each call, whether it has a backward pass, and what it gives in float32."""
    for case in cases.cases_of(name, options.samples, options.device):
        for backward in (True, False):
            if not isinstance(expected := attempt(run, case, torch.float32, backward), Exception):
                yield case, backward, expected, case.has_fixed_values
                break


def sweep(name, options):
    runs = list(runs_of(name, options))
    for level in options.levels:
        model = amp.initialize(Model().to(options.device), opt_level=level, verbosity=0)
        for plain, backward, expected, has_fixed_values in runs:
            for case in plain.mixes():
                if level in ("O1", "O4") or case.narrow.count(False) == 1:
                    fault = fault_of(case, model, level, backward, expected if has_fixed_values else None)
                    yield name, level, case, fault
        amp.reset()


def fault_of(case, model, level, backward, expected):
    dtype, by_lists = DTYPES[level], level in ("O1", "O4")
    is_listable = not OUT_OF_REACH.match(case.op)
    actual = attempt(run, case, dtype, backward, model)
    with wrap.installed(False):
        if by_lists:
            autocast = torch.autocast(model.weight.device.type, dtype)
            peer = attempt(run, case, dtype, backward, autocast(lambda call: call()))
        else:
            peer = attempt(run, case.mixes()[0], dtype, backward)
    has_peer = not isinstance(peer, Exception)
    if isinstance(actual, Exception):
        is_owed = has_peer or by_lists if is_listable else has_peer and by_lists
        return cases.summary_of(actual) if is_owed and not REFUSALS.search(str(actual)) else None
    is_narrower = by_lists and has_peer and (actual[0].dtype, peer[0].dtype) == (dtype, torch.float32)
    if is_narrower and is_listable and all(case.narrow) and not SAFE_IN_16_BITS.search(case.op):
        return "gives 16 bits, where autocast gives float32"
    if expected is None or case.op == "linalg.pinv.singular":  # which any rounding makes regular
        return None
    error = error_of(actual, expected, dtype)
    allowed = max(4 * torch.finfo(dtype).eps, 2 * error_of(peer, expected, dtype) if has_peer else 0)
    return None if error <= allowed else f"off by {error:.1e}, where rounding explains {allowed:.1e}"


if __name__ == "__main__":
    parser = cases.parser(__doc__, samples=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--levels", nargs="+", default=list(DTYPES), choices=DTYPES)
    options = parser.parse_args()
    cases.report(lambda name: sweep(name, options), options)
