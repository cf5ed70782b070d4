"""Sets aside the default device of ``with torch.device(...)`` and ``torch.set_default_device``.

The compiler's analyses and the runtime make tensors for their own bookkeeping, and mean the CPU
where they name no device.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import overrides
from torch.utils._device import DeviceContext


@contextlib.contextmanager
def without_default_device() -> Iterator[None]:
    """Take the default device off this thread's stack of torch function modes, for a while.

    Making the CPU the default instead would move the argument of ``torch.as_tensor`` there, and
    would send every operation through Python.
    """
    modes = overrides._get_current_function_mode_stack()
    others = [mode for mode in modes if not isinstance(mode, DeviceContext)]
    if len(others) == len(modes):
        yield
        return
    _replace_modes(others)
    try:
        yield
    finally:
        _replace_modes(modes)


def _replace_modes(modes: Sequence[overrides.TorchFunctionMode]) -> None:
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
