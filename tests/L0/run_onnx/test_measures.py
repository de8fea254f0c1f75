"""Each measure by itself."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from apex.onnx.measures import DIFFERENCE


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
