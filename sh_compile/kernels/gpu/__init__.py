"""Lowerings for CUDA devices: Triton kernels, and the operators that launch them.

Only the modules named ``*_kernels`` import Triton, and they are imported at the first launch.
"""

from .operators import TRITON_EXPERT_LINEAR, TRITON_FLOAT_EXPERTS, TRITON_LINEAR
from .score_function import can_translate
