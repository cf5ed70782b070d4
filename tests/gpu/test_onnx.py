"""Exports on ONNX Runtime's CUDA provider, against the CPU."""

import onnxruntime
import pytest

import sh_compile
from ..models import transformed
from .models import (
    KINDS,
    SETTINGS,
    assert_recalls_alike,
    assert_same,
    assert_threads_may_share,
    on_gpu,
)

CUDA = "CUDAExecutionProvider"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        CUDA not in onnxruntime.get_available_providers(), reason="needs the onnx-gpu extra"
    ),
]


def exported(lm, folder, **options):
    sh_compile.export_onnx(lm, folder)
    return sh_compile.load_onnx(folder, [(CUDA, options)])


@pytest.mark.parametrize("options", [{}, {"enable_cuda_graph": 1}], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_onnx(name, options, tmp_path):
    lm = exported(transformed(name), tmp_path, **options)
    assert lm.device.type == "cuda"
    assert_same(lm, transformed(name))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_onnx_with_other_settings(settings, tmp_path):
    lm = transformed("llama", **settings)
    assert_same(exported(lm, tmp_path), lm, settings["budget"])


def test_onnx_from_a_model_on_the_gpu(tmp_path):
    assert_same(exported(on_gpu("llama", backend="eager"), tmp_path), transformed("llama"))


def test_threads_may_share_an_export_unless_it_captures(tmp_path):
    assert_threads_may_share(exported(transformed("llama"), tmp_path))
    with pytest.raises(ValueError, match="only the thread"):
        assert_threads_may_share(exported(transformed("llama"), tmp_path, enable_cuda_graph=1))


def test_recall_pins_and_restarts(tmp_path):
    on_cpu = transformed("llama", 60, policy="window", recall=True)
    assert_recalls_alike(exported(on_cpu, tmp_path), on_cpu)
