"""Why a node does not get a format's best form."""

import enum
from typing import NamedTuple


class Cause(enum.IntEnum):
    """From the most telling to the least."""

    REQUESTED = enum.auto()
    RANGE = enum.auto()
    SPIKE = enum.auto()
    ACCURACY = enum.auto()
    CONSTANT = enum.auto()
    NO_EVIDENCE = enum.auto()
    UNSUPPORTED = enum.auto()
    FRAGILE = enum.auto()


class Reason(NamedTuple):
    cause: Cause
    text: str
    severity: float = 0.0


UNREACHED = Reason(Cause.NO_EVIDENCE, "no sample reaches it")
