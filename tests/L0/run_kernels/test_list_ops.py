import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_kernels.backends import DTYPES, LAYOUTS, UPDATES, each_backend, laid_out, new_flag  # noqa: F401

from apex import kernels
from apex.kernels.updates import Weights

shapes = st.sampled_from([(), (0,), (1,), (5,), (33,), (3, 1, 7), (2, 0, 3), (130, 131), (2, 3, 4, 5)])
forms = st.tuples(st.sampled_from([*DTYPES, torch.float64]), st.sampled_from(LAYOUTS))


def make(shape, form, device):
    return laid_out(torch.randn(shape, device=device).to(form[0]), form[1])


@settings(max_examples=40)
@given(rows=st.lists(st.tuples(shapes, forms, forms, forms), max_size=5))
def test_any_mix_of_dtypes_and_layouts(device, rows):
    torch.manual_seed(0)
    x, y, out = ([make(row[0], row[index], device) for row in rows] for index in (1, 2, 3))
    flag = new_flag(device)
    kernels.scale(x, out, 0.25, flag)
    for source, result in zip(x, out, strict=True):
        assert torch.equal(result, (source.double() / 4).to(result.dtype))
    kernels.axpby(2.0, x, -0.5, y, out, flag)
    for a, b, result in zip(x, y, out, strict=True):
        torch.testing.assert_close(result, (2 * a.double() - b.double() / 2).to(result.dtype))
    assert kernels.l2_norms(x, 3.0).tolist() == pytest.approx([3 * t.double().norm().item() for t in x], 1e-6)
    assert kernels.max_norms(x).tolist() == pytest.approx(
        [t.abs().max().item() if t.numel() else 0 for t in x]
    )
    assert flag.item() == 0


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_conversions_are_torchs_bit_for_bit(device, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    wide = torch.empty(2**16, device=device)
    kernels.scale([every_value], [wide], 1.0)
    torch.testing.assert_close(wide, every_value.float(), rtol=0, atol=0, equal_nan=True)
    ties = (wide[:-1] / 2 + wide[1:] / 2).contiguous()
    random_bits = torch.randint(-(2**31), 2**31, (50_001,), dtype=torch.int32, device=device).view(
        torch.float32
    )
    for values in (ties, random_bits):
        narrow = torch.empty_like(values, dtype=dtype)
        kernels.scale([values], [narrow], 1.0)
        torch.testing.assert_close(narrow, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=30)
@given(form=forms, position=st.integers(0, 40_002), value=st.sampled_from([torch.inf, -torch.inf, torch.nan]))
def test_flag_sees_any_element(device, form, position, value):
    good = make([40_003], form, device).fill_(torch.finfo(form[0]).max)
    bad = laid_out(good, form[1])
    bad[position] = value
    flags = [new_flag("cpu") for _ in range(6)]
    kernels.check_finite([good, good], flags[0])
    kernels.check_finite([good, bad, good], flags[1])
    kernels.scale([good], [torch.empty_like(good)], 4.0, flags[2])  # only the output overflows
    kernels.scale([bad], [torch.empty_like(bad)], 0.0, flags[3])
    kernels.axpby(1.0, [good], 1.0, [bad], [torch.empty_like(bad)], flags[4], check=0)
    kernels.axpby(1.0, [good], 1.0, [bad], [torch.empty_like(bad)], flags[5], check=1)
    kernels.check_finite([good], flags[1])  # never cleared
    assert [flag.item() for flag in flags] == [0, 1, 0, 1, 0, 1]


def test_output_may_overlap_an_input(device):
    values = torch.arange(100.0, device=device)
    kernels.scale([values], [values], 2.0)
    kernels.scale([values[:-1]], [values[1:]], 1.0)
    assert values.tolist() == [0, *range(0, 198, 2)]


def test_writes_bump_version_counters(device):
    x, out = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    loss = out.square().sum()
    kernels.scale([x], [out], 2.0)
    assert x._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lists_may_span_devices(device):
    x = [torch.full((4,), 2.0, device=where) for where in (device, "meta", "cpu")]
    kernels.scale(x, x, 3.0)
    assert x[0].tolist() == x[2].tolist() == [6.0] * 4


def test_long_sums_keep_their_digits(device):
    x = torch.full((5_000_001,), 0.1, device=device)
    assert kernels.l2_norms([x]).item() == pytest.approx(x[0].item() * len(x) ** 0.5, rel=2e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[:5], "shape"),
        (lambda t: t.view(2, 3), "shape"),
        (lambda t: t.long(), "dtype"),
        (lambda t: t.to(torch.complex64), "dtype"),
        (lambda t: t.to("meta"), "one device"),
        (lambda t: t.to_sparse(), "dense"),
        (lambda t: t[:1].expand(6), "expanded"),
    ],
)
def test_a_bad_tensor_raises_before_any_write(device, spoil, message):
    src, first = [torch.ones(6, device=device)] * 2, torch.zeros(6, device=device)
    with pytest.raises(RuntimeError, match=message):
        kernels.scale(src, [first, spoil(torch.zeros(6, device=device))], 2.0)
    assert not first.any()


def test_bad_arguments(device):
    x = [torch.ones(2, device=device)] * 2
    with pytest.raises(RuntimeError, match="equally long"):
        kernels.scale(x, x[:1], 2.0)
    with pytest.raises(RuntimeError, match="one int32"):
        kernels.scale(x, x, 2.0, torch.zeros(1, device=device))
    with pytest.raises(RuntimeError, match="one for each"):
        kernels.scale(x, x, torch.ones(3, device=device))
    with pytest.raises(RuntimeError, match="argument to check"):
        kernels.axpby(1.0, x, 1.0, x, x, check=2)
    assert x[0].tolist() == [1, 1]


def test_norms_do_not_depend_on_the_thread_count():
    x, threads, results = (
        [torch.randn(size).half() for size in (300_001, 7, 50_000)],
        torch.get_num_threads(),
        [],
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(kernels.l2_norms(x).tolist())
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]


@pytest.mark.parametrize("size", [5, 1027, 300_001])
@pytest.mark.parametrize("dtype", DTYPES)
def test_take_edits_keeps_the_low_bits_of_unedited_elements(device, dtype, size):
    master = torch.randn(size, device=device)
    master[:4] = torch.tensor([1e30, torch.inf, 1e-30, torch.nan])
    copy, expected = master.to(dtype, copy=True), master.clone()
    for position, value in ((3, 0), (size // 2 + 2, 7), (size - 1, -torch.inf)):
        copy[position] = expected[position] = value
    untouched = torch.full((9,), 1 / 3, device=device)
    kernels.take_edits([copy, untouched.to(dtype, copy=True)], [master, untouched])
    assert torch.equal(master, expected)
    assert torch.equal(untouched, torch.full_like(untouched, 1 / 3))


@pytest.mark.parametrize("dtype", DTYPES)
def test_show_edits_spares_what_was_edited_in_the_copy(device, dtype):
    def repeated(*values):
        return torch.tensor(values, device=device).repeat(11)

    nan, masters = torch.nan, repeated(0.1, 0.2, 0.3, 0.4, 0.6)
    copies, seen = repeated(1, 2, nan, nan, 5).to(dtype), repeated(1, 0, nan, 4, nan).to(dtype)
    kernels.show_edits([copies], [masters], [seen])
    expected = [repeated(0.1, 2, 0.3, nan, 5).to(dtype), masters.to(dtype)]
    torch.testing.assert_close([copies, seen], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_updates_take_edits_as_they_pass(device, name, dtype):
    def run(skip=0, before=False, take_edits=False):
        torch.manual_seed(0)
        grads, masters, m, v = ([torch.rand(size, device=device) for size in (3, 1030)] for _ in range(4))
        copies = [master.to(dtype, copy=True) for master in masters]
        copies[1][::7] = 0
        if before:
            masters[1][::7] = 0
        if skip is not None:
            UPDATES[name](Weights(grads, masters, copies, 0.5, new_flag(device, skip), take_edits), m, v)
        return [masters, copies, m, v]

    torch.testing.assert_close(run(take_edits=True), run(before=True), rtol=0, atol=0)
    torch.testing.assert_close(run(skip=1, take_edits=True), run(skip=None), rtol=0, atol=0)
    assert run()[0][1][::7].abs().mean() > 0.25  # unasked, an update only writes to the copies


def test_large_tensors_may_overlap_too(device):
    values = torch.arange(600_000.0, device=device)
    kernels.scale([values[:-1]], [values[1:]], 1.0)
    assert torch.equal(values[1:], torch.arange(599_999.0, device=device))
