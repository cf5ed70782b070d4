"""An OpenAI-compatible HTTP server over any engine. Nothing here imports torch.

HTTP's thread:   guards -> body -> input_processor -> |               | -> responses
                                                      | request_queue |
the model's thread:           generation.Scheduler <- |               |
"""

from .app import build_app
from .connections import HttpServer
from .guards import ServerSettings
from .input_processor import InputProcessor
from .process import follow, new_scheduler, run_scheduler, serve
from .request_queue import RequestQueue
