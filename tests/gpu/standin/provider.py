"""ONNX Runtime's CPU provider under the CUDA provider's name.

The stand-in's addresses are the CPU's, so bindings to them work. This tests our bindings, and
nothing of the real provider.
"""

import ctypes
import math

import numpy as np
import onnxruntime as ort

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"


class Session(ort.InferenceSession):
    def __init__(self, path, options=None, providers=None, **others):
        given = dict((p, {}) if isinstance(p, str) else p for p in providers or ())
        self.claimed = [CUDA, CPU] if CUDA in given else [CPU]
        self.copies_integers = CUDA in given and not given[CUDA].get("enable_cuda_graph")
        super().__init__(path, options, providers=[CPU], **others)

    def get_providers(self):
        return self.claimed

    def get_provider_graph_assignment_info(self):
        return []  # nothing is known of where the real provider would put a node

    def io_binding(self):
        return Binding(self)


class Binding(ort.IOBinding):
    """An input that only the CPU's nodes read is copied when it is bound. Any integers may be."""

    def __init__(self, session):
        super().__init__(session)
        self.copies = {} if session.copies_integers else None

    def bind_input(self, name, device_type, device_id, dtype, shape, address):
        if self.copies is not None and dtype == np.int64:
            self.copies[name] = np.empty(shape, dtype)
            ctypes.memmove(self.copies[name].ctypes.data, address, 8 * math.prod(shape))
            address = self.copies[name].ctypes.data
        super().bind_input(name, "cpu", device_id, dtype, shape, address)

    def bind_output(self, name, device_type="cpu", *args, **kwargs):
        super().bind_output(name, "cpu", *args, **kwargs)


def install():
    ort.InferenceSession = Session
    ort.get_available_providers = lambda: [CUDA, CPU]
