"""The numerical verifier, which runs the rewritten model and the original on the same tokens.

The passes prove their rewrites by rules. These checks are the second line: they catch a wrong rule.
"""

from .changes import ReferenceLogits
from .copies import Expected, expect
from .far import verify_far
from .fingerprint import logit_fingerprint
from .numerics import TOLERANCES, arithmetic, logit_error, verify_numerics
from .optional_io import verified_optional_io, verified_sources
from .rewriting import exact_length, paired_logits, random_tokens, stepwise_logits, verify_rewriting
