"""Every tracer sees standard ops, and its graph is right on another input."""

import io

import pytest
import torch
from L0.run_fused_layer_norm.exact import assert_rounded, randomized
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from apex.kernels.backends import reference_only
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction, fused_rms_norm_affine


class AllNorms(nn.Module):
    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        kinds = FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
        norms = [kind(8) for kind in kinds] + [kind((3, 8), elementwise_affine=False) for kind in kinds[:2]]
        self.norms = nn.ModuleList(randomized(norm, device, dtype) for norm in norms)
        self.weight = nn.Parameter(torch.randn(8, device=device, dtype=dtype))

    def forward(self, x):
        outputs = [norm(x) for norm in self.norms]
        outputs.append(fused_rms_norm_affine(x, self.weight, [8]))
        if not torch.jit.is_scripting():
            outputs.append(FusedLayerNormAffineFunction.apply(x, self.weight, self.weight, (8,), 1e-5))
        else:
            outputs.append(self.last(x))
        return outputs

    def last(self, x):
        return nn.functional.layer_norm(x.float(), [8], self.weight.float(), self.weight.float()).type_as(x)


def through_a_file(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


TRACERS = {
    "trace": lambda model, x: through_a_file(torch.jit.trace(model, x, strict=False)),
    "script": lambda model, x: through_a_file(torch.jit.script(model)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": compiled,
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    ("input_dtype", "weight_dtype"),
    [(torch.float32,) * 2, (torch.half, torch.float32), (torch.float32, torch.half)],
)
def test_graph_has_the_same_values_dtypes_and_gradients(device, tracer, input_dtype, weight_dtype):
    model = AllNorms(device, weight_dtype)
    example, x = torch.randn(2, 4, 3, 8, device=device, dtype=input_dtype)
    graph = TRACERS[tracer](model, example)
    assert "apex_cpu" not in str(getattr(graph, "inlined_graph", getattr(graph, "graph", "")))
    actual, expected = graph(x.requires_grad_()), model(x)
    torch.testing.assert_close(actual, expected)
    dys = [torch.randn_like(y) for y in expected]
    for ours, theirs, dy in zip(actual, expected, dys, strict=True):
        [dx], [eager_dx] = (torch.autograd.grad(y, x, dy, retain_graph=True) for y in (ours, theirs))
        # Not element by element: torch's 16-bit LayerNorm on the CPU rounds its statistics to 16 bits.
        assert_rounded([dx], [eager_dx.double()], steps=4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_file_needs_nothing_of_ours(device, dynamo, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, (example, x) = AllNorms(device).eval(), torch.randn(2, 4, 3, 8, device=device)
    torch.onnx.export(
        model, (example,), path := tmp_path / "norms.onnx", input_names=["x"], dynamo=dynamo, opset_version=18
    )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    outputs = onnxruntime.InferenceSession(path).run(None, {"x": x.cpu().numpy()})
    torch.testing.assert_close([torch.from_numpy(y).to(device) for y in outputs], model(x))


def test_fake_and_meta_tensors(device):
    model = AllNorms(device)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert {y.shape for y in model(torch.empty(2, 3, 8, device=device))} == {(2, 3, 8)}
    assert {y.device.type for y in model.to("meta")(torch.empty(2, 3, 8, device="meta"))} == {"meta"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    norm, x = randomized(FusedLayerNorm(8), device), torch.randn(4, 8, device=device, requires_grad=True)
    torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(norm(x).sin().sum(), x)[0], rtol=0, atol=0)


def test_an_exported_norm_refuses_an_input_that_would_broadcast():
    with pytest.raises(RuntimeError, match="must end in normalized_shape"):
        torch.export.export(FusedRMSNorm(8), (torch.randn(4, 1),))


@pytest.mark.parametrize("route", ["reference", "compiled"])
def test_sixteen_bit_gradients_keep_their_digits_without_the_kernel(route):
    norm, x, dy = FusedLayerNorm(16).bfloat16(), torch.randn(4096, 16) + 30, torch.randn(4096, 16) + 1
    exact = torch.nn.LayerNorm(16, dtype=torch.float64)
    x, dy = x.bfloat16(), dy.bfloat16()
    with reference_only():
        (torch.compile(norm, backend="aot_eager") if route == "compiled" else norm)(x).backward(dy)
    exact(x.double()).backward(dy.double())
    for ours, right in zip(norm.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, right.grad.bfloat16())
