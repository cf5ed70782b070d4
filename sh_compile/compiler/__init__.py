"""From a model to a runnable one: capture, passes, verification, back end.

``analyse`` does the slow half, which no setting affects. Its ``Program`` can then be built with
any number of budgets and policies.
"""

from .analysis import analyse
from .options import CompileOptions
from .program import Compiled, Program
