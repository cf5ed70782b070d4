"""Opens a hub id, a model's folder, a saved folder or an export, for generating text.

A *saved folder* is what ``save_pretrained`` writes for torch, and an *export* is a folder of ONNX.
Both are *compiled folders*. Anything else is an *original* model, which has yet to be compiled.

A ``Session``, the command line and the server all call ``open_model``. An export on a CPU opens
without torch; all else goes through ``with_torch.py``.
"""

from .edits import accept_edits
from .loaded import LoadedModel, TokenizerNeed
from .opening import open_model
from .options import COMPILE_OPTIONS, LoadOptions, is_compiled_folder
