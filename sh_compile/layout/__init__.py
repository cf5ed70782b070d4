"""The shape of a model's state, the budgets that size it, and the stored formats. No torch."""

from .behaviour import Behaviour
from .holding import SINKS, Recall
from .needs import RECENT, SCALE_DTYPE, Needs
from .signature import (
    HIDDEN,
    INPUT_DIMS,
    LOGITS,
    Extras,
    Ports,
    StepInputs,
    output_name,
    state_dims,
)
from .state import SCALES, Group, Layout, Role, StateTensor, Store, dtype_name
