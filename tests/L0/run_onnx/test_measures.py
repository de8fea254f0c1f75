"""Each measure by itself."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from L0.run_onnx.models import (
    normal,
)

from apex.onnx.measures import DIFFERENCE, MEASURES


@pytest.mark.parametrize(
    ("actual", "expected", "result"),
    [
        ([1.0, -4.5], [1.0, -4.0], 0.125),
        ([0.5], [0.0], 0.5),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([math.nan, -math.inf, 3.0], [math.nan, -math.inf, 2.0], 0.5),
        ([-3e38, 3.0], [-3e38, 2.0], 0.5),
        ([-math.inf, 2.0], [-3e38, 2.0], math.inf),
        ([1.0, 1.0], [1.0], math.inf),
        ([], [], 0.0),
        ([[640.0, 480.0, 0.75]], [[640.0, 480.0, 0.5]], 0.25),  # a score beside coordinates
        ([[2.0, 0.0015]] * 16, [[2.0, 0.001]] * 16, 0.5),  # a column that is small throughout
        ([4.0, -2.0, 0.5], [4.0, -2.0, 0.0], 0.125),  # a logit near zero is no part of its own
        ([[2.0] * 31 + [0.0]] * 16, [[2.0] * 31 + [1e-3]] * 16, 5e-4),  # nor is a quiet unit
        ([0] * 99 + [1], [0] * 98 + [1, 1], 0.5),  # a rare class is missed
        ([False] * 97 + [True] * 3, [False] * 98 + [True] * 2, 0.5),  # or found where it is not
    ],
)
def test_difference(actual, expected, result):
    assert DIFFERENCE.error(np.array(actual), np.array(expected)) == pytest.approx(result)


@given(values=arrays(np.float64, (5, 20), elements=st.floats(-1e3, 1e3)), share=st.floats(0, 0.1))
def test_no_part_errs_by_more_than_its_elements_do(values, share):
    assert DIFFERENCE.error(values * (1 + share), values) <= share + 1e-9 or np.abs(values).max() < 1e-300


def sound(phase=0.0, length=16_000, pitch=220.0):
    """A vowel that swells and fades."""
    time = np.linspace(0, 1, length)
    overtones = sum(
        np.sin(2 * np.pi * n * pitch * time * length / 16_000 + n * phase) / n for n in range(1, 20)
    )
    return np.float32(overtones * np.sin(np.pi * time) ** 2)


@pytest.mark.parametrize(
    ("name", "actual", "expected", "result"),
    [
        ("probability", [2.1e-6], [2.0e-6], 1e-7),
        ("probability", [0.1, 0.9], [0.2, 0.8], 0.1),
        ("logits", [-99.0, -97.0], [1.0, 3.0], 0.0),
        ("logits", [-100.0, -100 + math.log(3)], [-100.0, -100.0], 0.25),
        ("logits", [[math.log(3)]], [[0.0]], 0.25),
        ("logits", [0.0, math.log(3), -math.inf], [0.0, 0.0, -math.inf], 0.25),
        (
            "top1",
            [[1.0, 2.0], [1.0, 2.0], [9.0, 0.0], [0.0, 1.0]],
            [[2.0, 1.0]] + [[1.0, 2.0], [2.0, 1.0], [1.0, 2.0]],
            0.25,
        ),
        ("top1", [[0.49], [0.9]], [[0.51], [0.6]], 0.5),
        ("top1", [1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ("cosine", [[3.0, 0.0], [1.0, 1.0]], [[1.0, 0.0], [1.0, 0.0]], 1 - 0.5**0.5),
        ("cosine", [[0.0, 0.0]], [[0.0, 0.0]], 0.0),
        ("cosine", [[0.0, 0.0]], [[1.0, 0.0]], 1.0),
    ],
)
def test_each_measure_in_its_own_unit(name, actual, expected, result):
    assert MEASURES[name].error(np.array(actual), np.array(expected)) == pytest.approx(result, abs=1e-12)


@pytest.mark.parametrize("name", MEASURES)
def test_no_measure_passes_a_nan_or_a_lost_half(name):
    spoilt = sound()
    spoilt[5] = np.nan
    assert MEASURES[name].error(sound(), sound()) == pytest.approx(0, abs=1e-9)
    assert MEASURES[name].error(spoilt, sound()) == MEASURES[name].error(sound()[:8000], sound()) == math.inf


def test_the_spectrum_hears_pitch_volume_and_noise_but_not_phase_or_length():
    def distance(actual):
        return MEASURES["spectrum"].error(actual, sound())

    assert distance(sound(phase=1.0)) < 1 and distance(sound(length=16_400)) < 1
    assert min(map(distance, (sound(pitch=240), 2 * sound(), sound() + normal(16_000, scale=0.1)))) > 2
