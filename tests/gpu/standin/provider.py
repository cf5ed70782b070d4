"""ONNX Runtime's CPU provider under the CUDA provider's name.

The stand-in's addresses are the CPU's, so bindings to them work. This tests our bindings, and
nothing of the real provider.
"""

import onnxruntime as ort

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"


class Session(ort.InferenceSession):
    def __init__(self, path, options=None, providers=None, **others):
        names = [p if isinstance(p, str) else p[0] for p in providers or ()]
        self.claimed = [CUDA, CPU] if CUDA in names else [CPU]
        super().__init__(path, options, providers=[CPU], **others)

    def get_providers(self):
        return self.claimed


def _on_the_cpu(bind):
    def bind_on_the_cpu(binding, name, device_type="cpu", *args, **kwargs):
        return bind(binding, name, "cpu", *args, **kwargs)

    return bind_on_the_cpu


def install():
    ort.InferenceSession = Session
    ort.get_available_providers = lambda: [CUDA, CPU]
    ort.IOBinding.bind_input = _on_the_cpu(ort.IOBinding.bind_input)
    ort.IOBinding.bind_output = _on_the_cpu(ort.IOBinding.bind_output)
