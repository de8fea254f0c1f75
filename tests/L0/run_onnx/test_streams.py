"""A state that is fed back holds over a long stream."""

import numpy as np
import onnx
import onnxruntime
import pytest
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    error,
    mlp,
    normal,
    refused,
    rows,
    run,
    shrink,
    weight,
    write,
)
from onnx.reference import ReferenceEvaluator

from apex.onnx import VerificationError


def stream(path, frames, state, rounded=False):
    """The inputs and the first output of each step."""
    session = ReferenceEvaluator(path) if rounded else onnxruntime.InferenceSession(path)
    steps = []
    for x in frames:
        y, following = session.run(None, feeds := {"x": x, "memory": state})
        steps.append((feeds, y))
        state = following
    return steps


UPDATES = {
    "gate": """z = Gemm(x, w, slow) keep = Sigmoid(z)
        step = Sub(memory, level) kept = Mul(keep, step) next = Add(level, kept)""",
    "decay": "old = Mul(memory, decay) new = Mul(level, rate) next = Add(old, new)",
    "total": "new = Mul(level, rate) next = Add(memory, new)",
    "product": "old = MatMul(memory, decays) new = Mul(level, rate) next = Add(old, new)",
}


@pytest.mark.parametrize(("update", "is_fresh"), [*((name, False) for name in UPDATES), ("product", True)])
def test_a_slow_state_holds_for_thousands_of_steps(update, is_fresh, monkeypatch):
    """Fresh samples all have the state that a stream starts from."""
    monkeypatch.setattr("apex.onnx.streams._MOST_STEPS", 256)  # the file must hold far beyond its check
    write(
        f"""g (float[1, 16] x, float[1, 16] memory) => (float[1, 16] y, float[1, 16] next) {{
            h = MatMul(x, a)  wide = Relu(h)  p = MatMul(wide, b)  level = Abs(p)
            {UPDATES[update]}
            rest = Sub(level, next)  y = Neg(rest)
        }}""",
        a=weight(16, 512),
        b=weight(512, 16),
        w=weight(16, 16, 0.1),
        slow=np.full(16, 7.5, np.float32),
        decay=np.full(16, 0.9993, np.float32),
        decays=np.eye(16, dtype=np.float32) * 0.9993,
        rate=np.float32(0.0007),
    )
    frames, start = normal(3000, 1, 16), np.zeros((1, 16), np.float32)
    samples = [feeds for feeds, _ in stream(SOURCE, normal(60, 1, 16), start)[9::10]]
    report = shrink(*(feeds | {"memory": start} if is_fresh else feeds for feeds in samples))
    assert report.verified and any(check.startswith("stream of") for check in report.checks)
    assert report.half_products >= 2 and report.size_ratio < 0.6
    actual, expected = stream(RESULT, frames, start, rounded=True), stream(SOURCE, frames, start)
    assert error(*(np.array([y for _, y in steps[-100:]]) for steps in (actual, expected))) <= 2e-2


def test_a_cache_is_run_as_it_grows_and_its_attention_stays_in_16_bits():
    write(
        """g (float[1, 64] x, float[past, 64] memory) => (float[1, 64] y, float[total, 64] next) {
            key = MatMul(x, a)  next = Concat <axis = 0> (memory, key)
            query = MatMul(x, b)  keys = Transpose(next)  scores = MatMul(query, keys)
            shares = Softmax(scores)  y = MatMul(shares, next)
        }""",
        a=weight(),
        b=weight(scale=0.1),
    )
    start = np.zeros((0, 64), np.float32)
    report = shrink(*(feeds for feeds, _ in stream(SOURCE, normal(7, 1, 64), start)[1:]))
    assert report.verified and report.half_products == 4
    assert any(check.startswith("stream of") for check in report.checks)
    frames = normal(600, 1, 64)
    assert (
        error(stream(RESULT, frames, start, rounded=True)[-1][1], stream(SOURCE, frames, start)[-1][1])
        <= 2e-2
    )


def test_an_output_that_only_has_its_inputs_shape_is_no_state():
    onnx.save(mlp(), SOURCE)
    report = shrink(rows(), rows())
    assert report.half_products == 2 and not any(check.startswith("stream") for check in report.checks)


@pytest.fixture
def rotations():
    """Samples of a model that turns its input. Rounded weights turn it by a slightly wrong angle."""
    text = "g (float[1, 136] x, float[1, 136] memory) => (float[1, 136] y) { y = Gemm(memory, turn, x) }"
    write(text, turn=np.linalg.qr(normal(136, 136))[0])
    return [{"x": normal(1, 136, scale=0.01), "memory": normal(1, 136)} for _ in range(5)]


def test_a_state_that_no_choice_can_hold_is_refused(rotations):
    rotations[1]["memory"] = run(SOURCE, rotations[0])[0]
    refused("of a stream in which 'y' is fed back", VerificationError, samples=rotations)


def test_a_file_is_not_refused_for_a_stream_that_nobody_may_run(rotations):
    *samples, other = rotations
    with pytest.warns(UserWarning, match="If you feed 'y' back as 'memory'"):
        report = shrink(*samples)
    assert not report.verified and report.size_ratio < 0.55
    assert_right(other)
