"""OpenAI's API over any engine, with continuous batching. No torch.

HTTP's thread     requests -> intake -> |          | -> responses
                                        | exchange |
the model's         scheduler, places <-|          |
"""

from .app import build_app
from .exchange import Exchange
from .guards import Limits
from .intake import Intake
from .process import follow, serve
from .scheduler import Scheduler
