"""The shape of a model's state, the budgets that size it, and the stored formats. No torch."""

from .cache_spec import RECENT, SCALE_DTYPE, CacheSpec
from .fingerprint import LogitFingerprint
from .index_spec import FEATURES, IndexSpec
from .reserved_slots import SINKS, NoRoomForRecallError, Recall
from .signature import (
    HIDDEN,
    INPUT_DIMS,
    LOGITS,
    OptionalInputs,
    OptionalIO,
    StepInputs,
    output_name,
    state_dims,
)
from .state import SCALES, Group, Layout, Role, StateTensor, Store, dtype_name
