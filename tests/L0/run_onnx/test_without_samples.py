"""Without samples, only what is bounded computes in 16 bits."""

import numpy as np
import onnx
import pytest
from L0.run_onnx.models import (
    MLP,
    RESULT,
    SOURCE,
    assert_right,
    mlp,
    normal,
    rows,
    types_of,
    weight,
    write,
)

from apex.onnx import convert


@pytest.mark.parametrize(
    ("inputs", "start", "feeds"),
    [
        ("int64[batch, length] ids", "x = Gather(table, ids)", {"ids": np.array([[3, 19, 0]])}),
        ("float[batch, length, 64] v", "x = Sqrt(v)", {"v": np.abs(normal(1, 5, 64))}),
        ("float[batch, length] v", "x = Reshape(v, frames)", {"v": normal(2, 320)}),
    ],
)
def test_without_samples_inputs_are_made_up_and_that_is_said(inputs, start, feeds):
    text = f"g ({inputs}) => (float[batch, ?, 64] y) {{ {start} y = MatMul(x, a) }}"
    write(text, a=weight(), table=weight(20), frames=np.array([0, -1, 64]))
    with pytest.warns(UserWarning, match="ranges are guesses"):
        report = convert(SOURCE, RESULT)
    # Only a table's rows are bounded.
    assert report.half_products == ("ids" in feeds) and report.size_ratio < 0.55
    assert not report.verified and "Samples would give more" in str(report)
    assert_right(feeds)


def test_a_decoders_cache_is_guessed_to_be_empty():
    write(
        """g (float[b, new, 64] x, float[b, past, 64] cache, float[b, total, 1] mask)
        => (float[b, total, 64] y) {
            all = Concat <axis = 1> (cache, x)
            joined = Concat <axis = 2> (all, mask)
            y = MatMul(joined, a)
        }""",
        a=weight(65),
    )
    with pytest.warns(UserWarning, match="guesses"):
        assert convert(SOURCE, RESULT).checks["rounded run"] == "passed"
    assert_right({"x": normal(1, 1, 64), "cache": normal(1, 5, 64), "mask": normal(1, 6, 1)})


def test_a_model_that_refuses_every_guess_still_shrinks():
    write(
        "g (float[n] v) => (float[1, 64] y) { x = Reshape(v, shape) y = MatMul(x, a) }",
        shape=np.array([1, 77]),
        a=weight(77),
    )
    with pytest.warns(UserWarning, match="refused every made-up input|guesses|could"):
        report = convert(SOURCE, RESULT)
    assert not report.verified and report.size_ratio < 0.55
    assert_right({"v": normal(77)})


def convert_blindly():
    with pytest.warns(UserWarning, match="no samples"):
        report = convert(SOURCE, RESULT)
    assert not report.verified and report.size_ratio < 0.55
    return report


def test_sound_in_the_range_of_16_bit_integers_does_not_overflow():
    onnx.save(mlp(), SOURCE)
    assert convert_blindly().half_products == 0
    assert_right(rows(scale=30_000))


def test_what_follows_a_norm_is_bounded():
    text = MLP.replace("Relu(h)", "LayerNormalization(h, gain)")
    write(text, a=weight(), b=weight(), gain=np.ones(64, np.float32))
    convert_blindly()
    assert types_of("MatMul") == ["float", "float16"]
    assert_right(rows(scale=30_000))
