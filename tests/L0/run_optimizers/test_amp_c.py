import pytest
import torch
from L0.run_kernels.backends import each_backend, new_flag  # noqa: F401
from L0.run_optimizers import formulas
from L0.run_optimizers.training import assert_near, assert_same, make_params, step_together, twins

import amp_C
from apex.multi_tensor_apply import multi_tensor_applier as run


def zeros(tensors, dtype=None):
    return [torch.zeros_like(tensor, dtype=dtype) for tensor in tensors]


def one(value, device, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=device)


def test_scale_and_axpby_through_views_of_a_flat_buffer(device):
    x, flag = make_params(device), new_flag(device)
    flat = torch.zeros(sum(map(torch.numel, x)), device=device)
    views = flat.split([tensor.numel() for tensor in x])
    run(amp_C.multi_tensor_scale, flag, [x, views], 2.0)
    run(amp_C.multi_tensor_axpby, flag, [views, x, views], 0.5, 3.0, -1)
    assert_near([flat], [4 * torch.cat([tensor.flatten() for tensor in x])])
    assert run.available and flag.item() == 0


def test_norms(device):
    x, flag = make_params(device, torch.half), new_flag(device)
    each = torch.stack([tensor.detach().double().norm() for tensor in x])
    expected, out = [each.norm().reshape(1), each], zeros(x, torch.float32)
    assert_near(run(amp_C.multi_tensor_l2norm, flag, [x], True), expected)
    assert_near(run(amp_C.multi_tensor_l2norm_mp, flag, [x], False), [expected[0], each[:0]])
    assert_near(
        run(amp_C.multi_tensor_unscale_l2norm, flag, [x], one(0.5, device), True), [e / 2 for e in expected]
    )
    assert_near(run(amp_C.multi_tensor_l2norm_scale, flag, [x, out], 4.0, True), expected)
    assert_same(out, [tensor.float() * 4 for tensor in x])
    assert run(amp_C.multi_tensor_l2norm, flag, [[]], False)[0].tolist() == [0]
    x[0].data[0] = torch.inf
    assert run(amp_C.multi_tensor_l2norm, flag, [x], False)[0].isinf() and flag.item() == 1
    assert run(amp_C.multi_tensor_l2norm_mp, flag, [x], False)[0].item() == 0


def test_sgd_adam_and_adagrad_match_torch(device):
    start = make_params(device)
    p, m, v, half, flag = twins(start), zeros(start), zeros(start), zeros(start, torch.half), new_flag(device)

    g = step_together(torch.optim.SGD(start, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True))
    for skip in (1, 0):
        lists = [[4 * grad for grad in g], p, zeros(p), half]
        run(
            amp_C.multi_tensor_sgd, new_flag(device, skip), lists, 0.1, 0.9, 0.0, 0.1, True, True, False, 0.25
        )
    assert_near(p, start)
    assert_same(half, [param.half() for param in p])

    g = step_together(torch.optim.Adagrad(start, lr=0.1, weight_decay=0.1, eps=1e-2))
    run(amp_C.multi_tensor_adagrad, flag, [g, p, zeros(p)], 0.1, 1e-2, 0, 0.1)
    assert_near(p, start)

    adam = torch.optim.AdamW(start, lr=0.01, weight_decay=0.1)
    run(
        amp_C.multi_tensor_adam,
        new_flag(device, 1),
        [step_together(adam), p, m, v],
        0.01,
        0.9,
        0.999,
        1e-8,
        1,
        1,
        1,
        0.1,
    )
    g = step_together(adam)
    scaled = [8 * grad for grad in g]
    for skip in (1, 0):
        arguments = (
            one(0.01, device),
            0.9,
            0.999,
            1e-8,
            one(2, device, torch.int32),
            1,
            1,
            0.1,
            one(1 / 8, device),
        )
        run(
            amp_C.multi_tensor_adam_capturable_master,
            new_flag(device, skip),
            [scaled, half, m, v, p],
            *arguments,
        )
    assert_near(p, start)
    assert_same([*scaled, *half], [*g, *(param.half() for param in p)])


@pytest.mark.parametrize("variant", ["lamb", "lamb_mp", "stages"])
def test_lamb(device, variant):
    p, flag = make_params(device), new_flag(device)
    m, v, formula = zeros(p), zeros(p), formulas.Lamb(p, lr=0.01)
    for step in (1, 2):
        formula.step(g := [torch.randn_like(param) for param in p])
        norm = run(amp_C.multi_tensor_l2norm, flag, [g], False)[0]
        common = 0.01, 0.9, 0.999, 1e-6, step, 1, 0.01, 1, 1
        if variant == "lamb":
            run(amp_C.multi_tensor_lamb, flag, [g, p, m, v], *common, norm, 1.0, False)
        elif variant == "lamb_mp":
            scaling = 4 * norm, one(4, device), False, one(0, device), one(0.25, device)
            run(
                amp_C.multi_tensor_lamb_mp,
                flag,
                [[4 * t for t in g], p, m, v, zeros(p, torch.half)],
                *common,
                *scaling,
            )
        else:
            u, decays = zeros(p), torch.full((len(p),), 0.01, device=device)
            run(
                amp_C.multi_tensor_lamb_stage1_cuda,
                flag,
                [g, p, m, v, u],
                decays,
                step - 1,
                0.9,
                0.999,
                1e-6,
                norm,
                1.0,
            )
            norms = [run(amp_C.multi_tensor_l2norm, flag, [tensors], True)[1] for tensors in (p, u)]
            run(amp_C.multi_tensor_lamb_stage2_cuda, flag, [p, u], *norms, 0.01, 0.01, False)
    assert_near(p, formula.params)


def test_novograd(device):
    p = make_params(device)
    m, norms, formula = (
        zeros(p),
        torch.zeros(len(p), device=device),
        formulas.NovoGrad(p, lr=0.1, init_zero=True),
    )
    for step in (1, 2):
        formula.step(g := [torch.randn_like(param) for param in p])
        run(
            amp_C.multi_tensor_novograd,
            new_flag(device),
            [g, p, m],
            norms,
            0.1,
            0.9,
            0.999,
            1e-8,
            step,
            1,
            0.0,
            1,
            1,
            2,
        )
    assert_near([*p, norms], [*formula.params, formula.n])


def test_update_scale_hysteresis(device):
    scale, growth, patience = one(8, device), one(0, device, torch.int32), one(2, device, torch.int32)
    scales = [
        amp_C.update_scale_hysteresis(scale, growth, patience, one(found, device), 2.0, 0.5, 2, 2).item()
        for found in (1, 0, 1, 1, 1, 0, 0, 0, 0)
    ]
    assert scales == [8, 8, 8, 4, 2, 2, 4, 4, 8]
    assert (
        amp_C.update_scale_hysteresis(scale.fill_(2.0**127), growth, patience, one(0, device), 2.0, 0.5, 1, 2)
        == 2.0**127
    )


def test_bad_lists_raise_before_any_write(device):
    p, flag = make_params(device), new_flag(device)
    before = twins(p)
    for lists, message in [
        ([p], "takes 2 lists"),
        ([p, p[1:]], "equally long"),
        ([p, [*p[:-1], p[0]]], "shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(amp_C.multi_tensor_scale, flag, lists, 2.0)
    assert_same(p, before)


def test_a_compiled_caller_gets_the_same_numbers(device):
    def clip(tensors, flag):
        norm, _ = run(amp_C.multi_tensor_l2norm, flag, [tensors], False)
        run(amp_C.multi_tensor_scale, flag, [tensors, tensors], 1 / norm)

    x = torch.full((4,), 3.0, device=device)
    torch.compile(clip, backend="aot_eager")([x], new_flag(device))
    assert_near([x], [[0.5] * 4])
