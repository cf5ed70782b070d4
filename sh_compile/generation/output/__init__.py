"""The form of a reply: its reasoning, its answer, its calls of tools, and JSON that fits a schema.

    chat template --learning--> Syntax --+--parser--> reasoning, content and tool calls
                                         +--grammar--> constraint (llguidance) --> allowed tokens

No model has code of its own here. ``formats.py`` puts the parts together for one request.
"""

from .constraint import Constraint, ConstraintError
from .formats import OutputFormats
from .parser import Delta, ReplyParser
from .syntax import FREE_TEXT, OutputFormat, ToolCall
