"""An OpenAI-compatible HTTP server over any engine. Nothing here imports torch.

HTTP's thread:       protocol -> input_processor -> |               | -> responses
                                                    | request_queue |
the model's thread:         generation.Scheduler <- |               |
"""

from .app import build_app
from .guards import Limits
from .input_processor import InputProcessor
from .process import follow, new_scheduler, serve
from .request_queue import RequestQueue
