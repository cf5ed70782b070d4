import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest
import torch

from . import models
from .garbage import collect_seldom
from .gpu import standin

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--renew", action="store_true", help="rewrite the snapshots of graphs")


def pytest_collection_finish():
    collect_seldom()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def counted():
    """``with counted() as seen:`` counts copies, waits and captures on the stand-in for a GPU."""
    if standin.mode is None:
        pytest.skip("only the stand-in counts: see tests/gpu/standin")
    from .gpu.standin import events

    return events.counted


@pytest.fixture(scope="session")
def folder_model(tmp_path_factory):
    """The folder of a tiny llama with a tokenizer of bytes and a chat template."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save_tiny(folder)
    return folder
