import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PRELAYER_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("PRELAYER_REQUIRE_GPU") == "1":
            pytest.fail("PRELAYER_REQUIRE_GPU=1, but torch sees no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _fresh(request):
    torch.manual_seed(0)
    if request.node.get_closest_marker("compiles"):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
