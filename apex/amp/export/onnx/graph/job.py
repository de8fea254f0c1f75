"""What the caller's process asks of the worker, and what it gets back."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

PASSED = "passed"


def unverified(why: str) -> str:
    return f"unverified: {why}"


@dataclass(frozen=True)
class Case:
    """One input, and what the PyTorch model gives for it in fp32."""

    label: str
    feeds: dict[str, np.ndarray]
    expected: list[np.ndarray]


@dataclass(frozen=True)
class Job:
    source: Path  # the fp32 graph
    target: Path
    precision: str
    tolerance: float
    verify: bool
    external_data: bool
    initializers_as_inputs: bool
    modules: dict[str, str]  # by node name
    requested: set[str]  # nodes to keep in fp32
    weights: set[str]  # initializers that are in the model's state_dict
    samples: list[Case] = field(default_factory=list)
    unseen: Case | None = None  # takes no part in the choice of precisions
    may_retry: bool = False


@dataclass
class Outcome:
    products: int = 0
    half_products: int = 0
    kept_fp32: dict[str, str] = field(default_factory=dict)
    fp32_weights: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)


class UnseenInputFailed(Exception):
    """Rounding hurts the unseen input but not the samples: it should become a sample."""
