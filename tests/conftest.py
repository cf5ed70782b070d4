# ruff: noqa: E402  (the environment is set before torch is imported)
import gc
import os
import shutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
gc.disable()  # while torch is imported and the tests are collected

import filelock
import hypothesis
import pytest
import torch
from _pytest import runner

import sh_compile
from . import models
from .garbage import collect_seldom, with_room_for_frames
from .gpu import standin

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")

# A worker takes a whole file at a time. With the long ones first, both workers end together.
LONG_FILES = (
    "test_compiled.py",
    "test_examples.py",
    "test_without_a_gpu.py",
    "test_saved.py",
    "test_checkpoints.py",
    "test_zoo.py",
    "test_fuzz.py",
    "test_plain_modules.py",
    "test_encoders.py",
    "test_sharding.py",
    "test_kernels.py",
    "test_triton.py",
    "test_forms.py",
    "test_sparse.py",
    "test_weight_bits.py",
)


def pytest_addoption(parser):
    parser.addoption("--renew", action="store_true", help="rewrite the snapshots of graphs")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    with_room_for_frames(lambda: runner.pytest_runtest_protocol(item, nextitem))
    gc.collect()
    collect_seldom()  # what a test leaves behind is shared models and imported modules
    return True


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {name: place for place, name in enumerate(LONG_FILES)}
        items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    collect_seldom()
    gc.enable()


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


@pytest.fixture(scope="session")
def export_of(tmp_path_factory):
    """``export_of(name, folder)`` fills a folder with the export of ``transformed(name)``.

    Each model is exported once, for all the workers.
    """
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def copy(name, folder):
        export = shared / f"export-of-{name}"
        with filelock.FileLock(f"{export}.lock"):
            if not export.exists():
                sh_compile.export_onnx(models.transformed(name), export)
        return shutil.copytree(export, folder, dirs_exist_ok=True)

    return copy
