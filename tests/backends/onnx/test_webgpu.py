"""Exports on ONNX Runtime's WebGPU provider: a real second provider, with memory of its own.

`make webgpu` sets up a software adapter for it, so it needs no GPU.
"""

import numpy as np
import onnxruntime as ort
import pytest
import torch

import sh_compile
from sh_compile.layout import StepInputs, output_name
from ...gpu.models import assert_same
from ...models import transformed
from ...promises import assert_close, random_ids

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*leaves these nodes")]
WEBGPU = ("WebGpuExecutionProvider", {"enableInt64": "1"})
NEEDS = (
    "needs onnxruntime-ep-webgpu, and a GPU or Mesa's lavapipe 26 or later: `make webgpu` sets "
    "them up"
)


@pytest.fixture(scope="module", autouse=True)
def _provider():
    plugin = pytest.importorskip("onnxruntime_ep_webgpu", reason=NEEDS)
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    assert WEBGPU[0] in ort.get_available_providers(), NEEDS


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"policy": "window"}),
        ("llama", {"kv_bits": 8}),
        ("gemma2", {}),
        ("lfm2", {}),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_prefill_decode_and_eviction(name, settings, tmp_path):
    lm = transformed(name, **settings)
    sh_compile.export_onnx(lm, tmp_path)
    assert_same(sh_compile.load_onnx(tmp_path, [WEBGPU]), lm)


def test_nodes_that_fall_back_to_the_cpu_are_named(tmp_path):
    sh_compile.export_onnx(transformed("llama"), tmp_path)
    with pytest.warns(UserWarning, match=r"model\.onnx to the CPU.* Mod") as caught:
        sh_compile.load_onnx(tmp_path, [WEBGPU])
    assert not any("Shape" in str(w.message) or "MatMul" in str(w.message) for w in caught)
    with pytest.raises(ValueError, match="No CUDA graph can hold them"):
        sh_compile.load_onnx(tmp_path, [(WEBGPU[0], WEBGPU[1] | {"enable_cuda_graph": "1"})])


def test_state_is_updated_in_place_in_the_providers_memory(tmp_path):
    """Keys and values are bound as on CUDA: one buffer on the device is input and output."""
    lm = transformed("llama")
    sh_compile.export_onnx(lm, tmp_path)
    runner = sh_compile.load_onnx(tmp_path, [WEBGPU]).engine.runner
    session = runner.session
    tokens = random_ids(1, 12)
    state = {name: x.numpy() for name, x in lm(tokens[:, :4]).cache.state.items()}
    binding = session.io_binding()
    binding.bind_output("logits")
    buffers = {}
    takes = {spec.name for spec in session.get_inputs()}
    for name in takes & state.keys():
        binding.bind_cpu_input(name, state[name])
    for name in runner.graph.in_place:
        buffers[name] = session.create_ortvalue_from_shape_and_type(
            state[name].shape, state[name].dtype, "webgpu"
        )
        buffers[name].update_inplace(state[name])
        binding.bind_ortvalue_input(name, buffers[name])
        binding.bind_ortvalue_output(output_name(name), buffers[name])
    assert "g0_keys" in buffers
    for spec in session.get_outputs()[1:]:
        if spec.name not in map(output_name, buffers):
            binding.bind_output(spec.name)

    logits = []
    for at in range(4, 12):
        step = StepInputs(tokens[:, at : at + 1].tolist(), [at], [at], [1], [0])
        for name, values in step._asdict().items():
            if name in takes:
                binding.bind_cpu_input(name, np.array(values))
        session.run_with_iobinding(binding)
        logits.append(torch.tensor(binding.get_outputs()[0].numpy()))
    assert_close(torch.stack(logits, 1), lm(tokens).logits[:, 4:])
