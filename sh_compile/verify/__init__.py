"""The numerical verifier: what the passes have made, against the original, on the same tokens."""

from .behaviour import observe
from .copies import Expected, expect
from .far import verify_batches, verify_far
from .numerics import TOLERANCES, arithmetic, logit_error, verify_numerics
from .ports import verified_ports, verified_sources
from .rewriting import exact_length, paired_logits, random_tokens, stepwise_logits, verify_rewriting
