"""Which op runs in which precision at O1 and O4."""

import copy
import math
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from L0.amp_helpers import HALF, OpLog, assert_identical, scope_of, set_up
from torch import nn

from apex import amp
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import fused_rms_norm_affine

f16, f32 = torch.float16, torch.float32

HALF_OPS = {
    "linear": lambda x: F.linear(x, x),
    "linear by keyword": lambda x: F.linear(input=x, weight=x),
    "conv": lambda x: F.conv1d(x[None], x[:, :, None]),
    "operator": lambda x: x @ x,
    "method": lambda x: x.mm(x),
    "bmm": lambda x: torch.bmm(x[None], x[None]),
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "einsum of a list": lambda x: torch.einsum("ij,jk", [x, x]),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "linalg": lambda x: torch.linalg.multi_dot([x, x, x]),
    "aten": lambda x: torch.ops.aten.mm.default(x, x),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=x),
}
FLOAT_OPS = {
    "F.softmax": lambda x: F.softmax(x, 1),
    "torch.softmax": lambda x: torch.softmax(x, 1),
    "Tensor.softmax": lambda x: x.softmax(1),
    "special.softmax": lambda x: torch.special.softmax(x, 1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "power": lambda x: x**2,
    "reflected power": lambda x: 2**x,
    "sum": lambda x: x.sum(),
    "loss": lambda x: F.mse_loss(x, x.t()),
    "fft": lambda x: torch.fft.rfft(x).real,
}


@pytest.mark.parametrize("level", ["O1", "O4"])
@pytest.mark.parametrize("op", HALF_OPS.values(), ids=HALF_OPS)
def test_half_ops(op, level, device):
    x = torch.randn(4, 4, device=device)
    expected, exact = op(x.to(HALF[level])), op(x)
    assert_identical(scope_of(level, device)(op, x), expected)
    assert_identical(op(x), exact)


@pytest.mark.parametrize("level", ["O1", "O4"])
@pytest.mark.parametrize("op", FLOAT_OPS.values(), ids=FLOAT_OPS)
def test_float_ops(op, level, device):
    x = torch.randn(4, 4, device=device).to(HALF[level])
    expected = op(x.float())
    assert_identical(scope_of(level, device)(op, x), expected)
    assert_identical(op(x), expected)


@pytest.mark.parametrize(
    "op",
    [
        lambda a, b: torch.cat([a, b]),
        lambda a, b: a * b[0, 0],
        lambda a, b: torch.dot(a[0], b[0]),
        lambda a, b: torch.lerp(a, b, 0.3),
        lambda a, b: a.index_add(0, torch.arange(4, device=a.device), b),
        lambda a, b: a.index_put((torch.arange(4, device=a.device),), b),
        lambda a, b: torch.where(b > 0, a, b),
    ],
)
def test_mixed_operands_are_promoted(op, device):
    a, b = torch.randn(4, 4, device=device).half(), torch.randn(4, 4, device=device)
    expected = op(a.float(), b)
    set_up("O1", device=device)
    assert_identical(op(a, b), expected)
    assert op(a, b.half()).dtype is f16


def test_writes_keep_the_dtype_of_their_target(device):
    set_up("O1", device=device)
    x, index = torch.randn(4, 4, device=device), torch.arange(4, device=device)
    target = torch.zeros(4, 4, device=device)
    target[index] = x.half()
    assert_identical(target, x.half().float())
    assert_identical(torch.zeros_like(x).index_add_(0, index, x.half()), x.half().float())
    with amp.disable_casts():
        product = x @ x
    assert_identical(torch.mm(x, x, out=target), product)
    assert_identical(torch.zeros_like(x).addmm_(x, x), product)
    with pytest.raises(NotImplementedError, match=r"x\.exp"):
        x.half().exp_()


def test_other_types_and_devices_are_left_alone(device):
    set_up("O1", device=device)
    for dtype in (torch.float64, torch.bfloat16):
        x = torch.randn(4, 4, device=device, dtype=dtype)
        assert (x @ x).dtype is x.softmax(1).dtype is dtype
    elsewhere = torch.randn(4, 4, device="meta")
    assert (elsewhere @ elsewhere).dtype is f32


def test_sparse_products_stay_in_float32(device):
    set_up("O1", device=device)
    x = torch.randn(4, 4, device=device).half()
    assert_identical(torch.mm(torch.eye(4, device=device).to_sparse(), x), x.float())


def test_attention_layer_casts_its_products_but_not_its_softmax(device):
    layer, _ = set_up("O1", nn.MultiheadAttention(8, 2), device=device)
    x = torch.randn(3, 2, 8, device=device)
    with OpLog() as log:
        _, probabilities = layer(x, x, x, average_attn_weights=False)
    assert log.dtypes_of("addmm", "mm", "bmm") == {f16}
    assert probabilities.dtype is f32 and not torch.equal(probabilities, probabilities.half().float())


@pytest.mark.parametrize("need_weights", [True, False])
def test_float32_masks_give_no_nan(need_weights, device):
    layer, _ = set_up("O1", nn.MultiheadAttention(8, 2), device=device)
    x = torch.randn(3, 1, 8, device=device)
    mask = torch.tensor([[0, -math.inf, -1e9], [torch.finfo(f32).min] * 3, [0, 0, 0]], device=device)
    output = layer(x, x, x, attn_mask=mask, need_weights=need_weights)[0]
    with amp.disable_casts():
        expected = layer(x, x, x, attn_mask=mask)[0]
    assert output.isfinite().all()
    torch.testing.assert_close(output[::2].float(), expected[::2], atol=3e-3, rtol=0)


def test_fill_values_meant_for_float32_saturate(device):
    set_up("O1", device=device)
    x = torch.ones(2, 2, device=device)
    scores = (x @ x).half()
    assert scores.masked_fill(x > 0, -1e9).softmax(1).tolist() == [[0.5, 0.5]] * 2
    assert torch.where(x < 0, scores, -1e9).isfinite().all()
    assert scores.masked_fill(x > 0, torch.tensor(-1e9)).isfinite().all()
    assert torch.full_like(scores, -1e9).clamp(max=1e6).isfinite().all()
    scores[x > 0] = -1e9
    assert scores.isfinite().all()
    assert scores.masked_fill(x > 0, -math.inf).isinf().all()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
def test_recurrent_layers_take_half_input(kind, level, device):
    model = nn.Sequential(nn.Linear(8, 8), kind(8, 4)).to(device)
    x = torch.randn(5, 2, 8, device=device)
    expected = model(x)[0]
    set_up(level, model, device=device)
    output = model(x)[0]
    assert output.dtype is (f32 if level == "O2" else HALF[level])
    torch.testing.assert_close(output.float(), expected, atol=4 * torch.finfo(HALF[level]).eps, rtol=0)
    output.sum().backward()
    assert all(param.grad.any() for param in model.parameters())


def test_recurrent_model_takes_a_packed_half_sequence(device):
    lstm, _ = set_up("O1", nn.LSTM(8, 4), device=device)
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 8, device=device).half() for n in (3, 2)])
    assert_identical(lstm(packed)[0].data, lstm(packed.float())[0].data)


def test_recurrent_weights_in_one_buffer_are_cast_as_one():
    gru, _ = set_up("O1", nn.GRU(4, 4))
    x = torch.randn(3, 2, 4)
    expected = gru(x)[0]
    expected_grads = torch.autograd.grad(expected.sum(), list(gru.parameters()))
    params = list(gru.parameters())[::-1]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(params), params)
    with OpLog() as log:
        output = gru(x)[0]
    assert log.casts_of(gru.weight_ih_l0) == 0
    assert_identical(output, expected)
    assert_identical(torch.autograd.grad(output.sum(), list(gru.parameters())), expected_grads)


def test_scripted_children_get_float32(device):
    child = torch.jit.script(nn.Linear(8, 4))
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 8), child), device=device)
    x = torch.randn(2, 8, device=device)
    assert_identical(model(x), child(model[0](x).float()))


@pytest.mark.parametrize("device", ["cuda" if torch.cuda.is_available() else "cpu"])
def test_binary_cross_entropy_is_banned_unless_allowed(device):
    p, target = torch.full((2,), 0.25, device=device).half(), torch.ones(2, device=device)
    amp.init()
    with pytest.raises(NotImplementedError, match="BCEWithLogitsLoss"):
        F.binary_cross_entropy(p, target)
    amp.init(allow_banned=True)
    assert F.binary_cross_entropy(p, target).item() == pytest.approx(math.log(4))


def test_cpu_upcasts_only_what_leaves_an_accelerator(device):
    set_up("O1", device=device)
    x = torch.ones(2, device=device, dtype=f16)
    assert x.cpu().dtype is (f16 if device == "cpu" else f32)
    with amp.export_mode():
        assert x.cpu().dtype is f16


def test_cpu_on_a_simulated_accelerator():
    set_up("O1", device="meta")
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, device="meta", dtype=f16)
        assert x.cpu().dtype is f32
        assert eval("x.cpu()", {"x": x, "__name__": "torch.onnx"}).dtype is f16
        with amp.export_mode():
            assert x.cpu().dtype is f16


def test_edited_lists_are_read_by_initialize(monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP32_FUNCS", [name for name in lists.FP32_FUNCS if name != "softmax"])
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    assert scope_of("O1")(F.softmax, torch.ones(2), 0).dtype is f16


def test_decorators_cast_only_while_casts_are_on():
    def dtypes(*tensors, extra):
        return [tensor.dtype for tensor in (*tensors, *extra)]

    half, full, widest = (d(dtypes) for d in (amp.half_function, amp.float_function, amp.promote_function))
    a, b = torch.ones(1), torch.ones(1).half()
    assert half(a, extra=[b]) == [f32, f16]
    set_up("O1")
    assert half(a, extra=[a]) == widest(b, extra=[b]) == [f16, f16]
    assert full(b, extra=[b]) == widest(b, extra=[a]) == [f32, f32]
    with amp.disable_casts():
        assert half(a, extra=[b]) == [f32, f16]


@pytest.mark.parametrize("owner", [torch, F])
def test_registering_a_torch_function_changes_the_policy_only(owner):
    original = owner.sigmoid
    amp.register_float_function(owner, "sigmoid")
    set_up("O1")
    assert owner.sigmoid is original
    assert owner.sigmoid(torch.ones(1).half()).dtype is f32
    amp.reset()
    set_up("O1")
    assert owner.sigmoid(torch.ones(1).half()).dtype is f16


def test_registration_wins_over_the_lists():
    amp.register_float_function(torch, "mm")
    set_up("O1")
    assert torch.mm(torch.ones(1, 1).half(), torch.ones(1, 1).half()).dtype is f32


def test_registering_other_functions():
    class Ops:
        @staticmethod
        def static(x):
            return x.dtype

        def method(self, x):
            return x.dtype

    library = types.SimpleNamespace(op=lambda x: x.dtype)
    for owner, name in ((library, "op"), (Ops, "static"), (Ops, "method")):
        amp.register_half_function(owner, name)
    set_up("O1")
    x = torch.ones(1)
    assert library.op(x) is Ops().static(x) is Ops().method(x) is f16
    with pytest.raises(ValueError, match="missing"):
        amp.register_half_function(library, "missing")
    with pytest.warns(UserWarning, match="no effect"):
        amp.register_half_function(nn.Linear, "forward")


@pytest.mark.parametrize("provoke", [lambda x: F.softmax(x), lambda x: F.mse_loss(x, x[0])])
def test_warnings_point_at_the_caller(provoke):
    set_up("O1")
    with warnings.catch_warnings(record=True) as caught, amp.export_mode():
        warnings.simplefilter("always")
        provoke(torch.ones(2, 2))
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, provoke.__code__.co_firstlineno)]


def test_nothing_in_torch_is_replaced():
    namespaces = (torch, F, torch.Tensor, nn.Module, nn.LSTM, torch.optim.SGD)
    sgd_first = torch.optim.SGD([torch.ones(1)])  # torch wraps `step` itself, at first use
    before = [dict(vars(namespace)) for namespace in namespaces]
    set_up("O1", nn.LSTM(2, 2), type(sgd_first))
    with amp.export_mode("fp32"):
        for namespace, names in zip(namespaces, before, strict=True):
            assert all(vars(namespace)[name] is value for name, value in names.items())


def test_a_recurrent_layer_of_another_model():
    teacher = nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 4))
    x = torch.randn(3, 8)
    expected = teacher[1](x.half().float())[0]
    model = scope_of("O1")
    assert_identical(teacher[1](x.half())[0], expected)
    assert model(teacher, x)[0].dtype is f16


@pytest.mark.torchvision
def test_boxes_with_half_scores():
    from torchvision.ops import nms

    set_up("O1")
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.5, 0.9, 0.1]).half(), 0.5).tolist() == [1, 2]


def test_the_branches_of_cond():
    model, _ = set_up("O1", nn.Linear(8, 8))
    hidden = model(torch.ones(8))
    assert_identical(torch.cond(hidden.sum() < 99, model, lambda x: -model(x), (hidden,)), model(hidden))


class Buffered(nn.Linear):
    """At O2 its buffers stay in float32."""

    def __init__(self, op):
        super().__init__(4, 4)
        self.op = op
        self.register_buffer("row", torch.zeros(4))
        self.register_buffer("scale", torch.tensor(1 / 3))

    def forward(self, x):
        return self.op(self, super().forward(x))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("compiled", [False, True])
def test_any_op_writes_into_a_float32_out(level, compiled):
    def peak(model, hidden):
        torch.max(hidden, 0, out=(model.row, torch.empty(4, dtype=torch.int64)))
        return torch.neg(model.row, out=hidden[0].clone()), hidden

    model, _ = set_up(level, Buffered(peak))
    with torch.no_grad():
        run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        negated, hidden = run(torch.randn(3, 4))
    assert_identical(model.row, hidden.amax(0).float())
    assert_identical(negated, -hidden.amax(0))


def test_a_scalar_buffer_leaves_arithmetic_in_16_bits():
    def dtypes(model, hidden):
        results = hidden * model.scale, hidden.where(hidden > 0, model.scale), hidden.lerp(model.scale, 0.5)
        return [result.dtype for result in results]

    assert set_up("O2", Buffered(dtypes))[0](torch.ones(4)) == [f16, f16, f32]


@pytest.mark.parametrize("op", [torch.Tensor.square_, torch.log1p_, nn.RReLU(inplace=True).eval()])
def test_in_place_forms_that_are_not_refused(op):
    x = torch.tensor([-0.5, 3.0])
    expected = op(x.clone()).half()
    set_up("O1")
    x = x.half()
    assert op(x) is x
    assert_identical(x, expected)


def test_a_power_in_place_is_float32_and_reaches_its_views():
    set_up("O1")
    x = torch.tensor([3.0, 300.0]).half()
    view = x[:1]
    x **= 2
    assert (x.tolist(), view.tolist()) == ([9, 90000], [9])


@pytest.mark.parametrize(
    "op",
    [
        lambda total, wide: total.div_(wide[0]),
        lambda total, wide: total.__itruediv__(wide),
        lambda total, wide: total.mul_(0).addcdiv_(wide / 2, wide),
        lambda total, wide: torch.div(total.clone(), wide, out=total),
    ],
)
def test_writing_rounds_the_result_and_not_the_operands(op, device):
    set_up("O1", device=device)
    total = torch.full((2,), 49984.0, dtype=f16, device=device)
    assert op(total, torch.full((2,), 99968.0, device=device)) is total
    assert total.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("equation", "dtype"),
    [("ij,kl->ijkl", f32), ("ij,ij->ij", f32), ("...i,...j", f32), ("ij,ij->i", f16), ("...i,...i", f16)],
)
def test_an_einsum_is_a_product_only_if_it_sums(equation, dtype):
    model, x = scope_of("O1"), torch.ones(2, 2)
    assert model(torch.einsum, equation, x, x).dtype is dtype
    model(torch.einsum, "ii->i", x).zero_()
    assert x.trace() == 0


def cube_function(device):
    class Cube(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device, cast_inputs=f32)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x @ x) * x

        @staticmethod
        @torch.amp.custom_bwd(device_type=device)
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    return Cube


@pytest.mark.parametrize("defined_first", [True, False])
def test_a_function_that_declares_its_precision(defined_first, device):
    x = torch.full((1, 1), 300.0, dtype=f16, device=device, requires_grad=True)
    early = cube_function(device)
    set_up("O1", device=device)
    cube = early if defined_first else cube_function(device)
    assert [cube.apply(x).item() for _ in range(2)] == [27e6] * 2
    assert torch.autograd.grad(cube.apply(x) / 27e4, x)[0].item() == 1
    amp.reset()
    assert cube.apply(x).dtype is f16


def test_an_op_that_declares_its_precision(device):
    @torch.library.custom_op(f"apex_tests::square_on_{device}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_fake(torch.empty_like)
    torch.library.register_autocast(square, device, f32)
    set_up("O1", device=device)
    x = torch.tensor(300.0, dtype=f16, device=device)
    assert square(x).item() == torch.compile(lambda x: square(x), backend="aot_eager")(x).item() == 9e4


def test_a_mask_that_holds_no_values():
    from torch.nn.attention.bias import causal_lower_right

    query, keys = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 4, 8)
    expected = F.scaled_dot_product_attention(query, keys, keys, causal_lower_right(2, 4))
    actual = scope_of("O1")(F.scaled_dot_product_attention, query, keys, keys, causal_lower_right(2, 4))
    torch.testing.assert_close(actual, expected.half(), atol=3e-3, rtol=0)


def test_private_ops_that_public_ones_call():
    set_up("O1")
    sample = torch.distributions.Dirichlet(torch.ones(3).half()).sample()
    assert sample.sum().item() == pytest.approx(1, abs=2e-3)
    average = [torch.zeros(2).half()]
    torch._foreach_lerp_(average, [torch.ones(2)], 0.25)
    assert average[0].tolist() == [0.25, 0.25]


def test_an_op_that_fails_halfway_is_not_repeated():
    set_up("O1")
    average = [torch.zeros(2), torch.zeros(2).half(), torch.zeros(2).half()]
    torch._foreach_lerp_(average, [torch.ones(2), torch.ones(2), torch.ones(2).half()], 0.5)
    assert [tensor.tolist() for tensor in average] == [[0.5, 0.5]] * 3


def test_a_grouped_product():
    x, experts, offsets = torch.randn(8, 16), torch.randn(2, 16, 16), torch.tensor([4, 8], dtype=torch.int32)
    actual = scope_of("O4")(lambda: F.grouped_mm(x, experts, offs=offsets))
    assert_identical(actual, F.grouped_mm(x.bfloat16(), experts.bfloat16(), offs=offsets))


@pytest.mark.parametrize("values", [f32, f16])
def test_flex_attention(values):
    from torch.nn.attention.flex_attention import flex_attention

    query, key, value = torch.randn(3, 1, 2, 8, 16)
    expected = flex_attention(query.half(), key.half(), value.half())
    assert_identical(scope_of("O1")(flex_attention, query, key, value.to(values)), expected)


def by_scan(layer, x):
    from torch._higher_order_ops import scan

    return scan(lambda carry, _: (layer(carry), layer(carry)), x, torch.zeros(2, 1))[0]


def by_while_loop(layer, x):
    from torch._higher_order_ops import while_loop

    return while_loop(lambda i, _: i < 2, lambda i, carry: (i + 1, layer(carry)), (torch.tensor(0), x))[1]


@pytest.mark.parametrize("loop", [by_scan, by_while_loop])
def test_the_body_of_a_loop(loop):
    x, weight = torch.randn(2, 4, 4)
    actual = scope_of("O1")(loop, lambda carry: carry @ weight, x)
    assert_identical(actual, (x.half() @ weight.half() @ weight.half()).float())


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_module_of_an_exported_program(decomposed):
    class Network(nn.Sequential):
        def forward(self, x):
            return super().forward(x).float().softmax(1)

    model, x = Network(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(3, 4)
    program = torch.export.export(model, (x,))
    module = (program.run_decompositions() if decomposed else program).module()
    with pytest.raises(RuntimeError, match="ExportedProgram.*O1"):
        set_up("O2", module)
    set_up("O1", module)
    with OpLog() as log:
        torch.testing.assert_close(module(x + 1), model(x + 1), atol=2e-3, rtol=0)
    assert log.dtypes_of("addmm") == {f16, f32} and log.dtypes_of("native_layer_norm", "_softmax") == {f32}


NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "batch": lambda: nn.BatchNorm1d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "rms": lambda: nn.RMSNorm(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "fused": lambda: FusedLayerNorm(4),
    "fused rms": lambda: FusedRMSNorm(4),
}


@pytest.mark.parametrize("by_vmap", [False, True])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_batched_gradients_through_a_norm(level, norm, by_vmap):
    model, x = nn.Sequential(nn.Linear(4, 4), NORMS[norm]()), torch.randn(5, 4, 4).requires_grad_()
    seeds = torch.randn(3, 5, 4, 4)

    def gradients():
        y, inputs = model(x).float(), [x, *model.parameters()]
        if by_vmap:
            return torch.vmap(lambda seed: torch.autograd.grad(y, inputs, seed, retain_graph=True))(seeds)
        return torch.autograd.grad(y, inputs, seeds, is_grads_batched=True)

    expected = gradients()
    set_up(level, model)
    torch.testing.assert_close(gradients(), expected, atol=5e-2, rtol=1e-2, check_dtype=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_fused_norms_follow_only_the_users_autocast(compiled, device):
    x, weight = torch.randn(2, 4, device=device), torch.ones(4, device=device)
    model = scope_of("O1", device)
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert (
        model(FusedLayerNorm(4).to(device), x).dtype
        is model(fused_rms_norm_affine, x, weight, (4,)).dtype
        is f32
    )


def test_quantisation_aware_training():
    quantiser = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    x = torch.randn(8).half()
    expected = copy.deepcopy(quantiser)(x.float())
    set_up("O1")
    assert_identical(quantiser(x), expected)


def test_gelu_between_layers_gives_the_same_bits_without_widening():
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 4)))
    x = torch.randn(4, 8)
    hidden = F.gelu(model[0](x))
    with OpLog() as log:
        assert_identical(model(x), model[2](hidden))
    assert (hidden.dtype, log.dtypes_of("gelu")) == (f32, {f16})


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "ignore_index": 1}, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (3, 4, 2)])
def test_cross_entropy(shape, options, device):
    logits, weight = torch.randn(shape, device=device).half(), torch.rand(4, device=device).half()
    labels = logits.argmin(min(1, logits.dim() - 1))
    expected = F.cross_entropy(logits.float(), labels, weight.float(), **options)
    set_up("O1", device=device)
    torch.testing.assert_close(F.cross_entropy(logits, labels, weight, **options), expected)


@pytest.mark.parametrize("op", [lambda x: x @ x, lambda x: x.repeat(-1, 1)])
def test_a_debugger_opens_in_the_callers_frame(op):
    set_up("O1")
    with pytest.raises(RuntimeError) as raised:
        op(torch.ones(2, 3))
    assert raised.traceback[-1].frame.code.raw is op.__code__
