"""ATen operations in standard ONNX, in forms that both the CPU and the CUDA provider run.

A rule gets the operation's fake result and all its arguments, and returns the ONNX values, or
``NotImplemented`` to have it decomposed. A complex tensor is a real one with a last dimension of 2.
"""

from . import layers, movement, pointwise, quantized, reductions  # they fill RULES
from .translator import RULES, Translator
