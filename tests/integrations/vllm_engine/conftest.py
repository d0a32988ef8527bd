from multiprocessing import forkserver

import pytest
from support.whole_vllm.models import save_model


def pytest_sessionfinish():
    forkserver._forkserver._stop()  # or it would outlive pytest by the seconds that it takes to exit


@pytest.fixture(scope="session")
def qwen2_5(tmp_path_factory):
    return save_model("qwen2_5_vl", tmp_path_factory.mktemp("qwen2_5"))
