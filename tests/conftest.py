import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "apex", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("apex")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    if reset := getattr(sys.modules.get("apex.amp"), "reset", None):
        reset()
