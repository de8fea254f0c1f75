"""Without built kernels, the list ops launch as few ops for many tensors as for a few."""

import gpu
import pytest
import torch
from L0.run_kernels.backends import UPDATES, new_flag
from torch.utils._python_dispatch import TorchDispatchMode

from apex import kernels
from apex.kernels import backends
from apex.kernels.updates import Weights

CALLS = {
    **UPDATES,
    "scale": lambda w, m, v: kernels.scale(w.grads, m, w.grad_scale, w.skip),
    "scale in place": lambda w, m, v: kernels.scale(m, m, 0.5, w.skip),
    "axpby": lambda w, m, v: kernels.axpby(w.grad_scale, w.grads, 1.0, m, m, w.skip),
    "check_finite": lambda w, m, v: kernels.check_finite(w.grads, w.skip),
    "l2_norms": lambda w, m, v: kernels.l2_norms(w.grads),
    "max_norms": lambda w, m, v: kernels.max_norms(w.grads),
    "show_edits": lambda w, m, v: kernels.show_edits(w.copies, w.params, w.grads),
    "take_edits": lambda w, m, v: kernels.take_edits(w.copies, w.params),
}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_launches_do_not_grow_with_the_list_and_never_wait(device, name):
    def launches(pairs):
        params = [torch.rand(shape, device=device) for shape in [(4, 2, 3, 3), (4,)] * pairs]
        params[::2] = [p.to(memory_format=torch.channels_last) for p in params[::2]]
        grads, copies = ([p.half() for p in params] for _ in range(2))
        m, v = ([p.clone() for p in params] for _ in range(2))
        weights = Weights(grads, params, copies, torch.ones(1, device=device), new_flag(device), True)
        with backends.reference_only(), Launches() as seen:
            CALLS[name](weights, m, v)
        return seen.names

    few = launches(2)
    assert launches(100) == few
    assert not [name for name in few if "_local_scalar_dense" in name]
    assert len(few) <= (30 if name not in ("lamb", "novograd") else 60)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CALLS)
def test_references_replay_in_a_graph_and_take_little_memory(name):
    def operands():
        torch.manual_seed(0)
        params, m, v = (
            [torch.rand(size, device="cuda") for size in [2**14] * 64 + [2**20]] for _ in range(3)
        )
        grads, copies = ([p.half() for p in params] for _ in range(2))
        return Weights(grads, params, copies, torch.tensor(0.5), new_flag("cuda"), True), m, v

    eager, captured = operands(), operands()
    with backends.reference_only():
        with gpu.measure() as cost:
            CALLS[name](*eager)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            CALLS[name](*captured)
    graph.replay()
    torch.testing.assert_close([captured[0][:3], *captured[1:]], [eager[0][:3], *eager[1:]], rtol=0, atol=0)
    assert cost.host_syncs == 0
    assert cost.peak_bytes <= 2 * sum(p.nbytes for p in eager[0].params)
