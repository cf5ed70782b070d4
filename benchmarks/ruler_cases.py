"""The six tasks of RULER (Hsieh et al., 2024) that need no data, from lm-evaluation-harness.

The harness makes a text for each question. Here the needles' cases share texts where that makes
them no easier, since a long text takes far more time than a question:

- In ``multikey_2`` and ``multikey_3`` every line is a needle, so ten of them are asked for.
- Past the model's positions, all needles of ``single_1`` lie in one text.

The harness's generators draw from the global random state, so this module seeds that.
"""

import contextlib
import functools
import io
import random
import re
from typing import Any

import numpy as np
from lm_eval.tasks.ruler import cwe_utils, fwe_utils, niah_utils, prepare_niah, vt_utils
from reply_cases import Case

# For each task: the kind of haystack, of key and of value.
NEEDLES = {
    "single_1": ("repeat", "words", "numbers"),
    "multikey_2": ("needle", "words", "numbers"),
    "multikey_3": ("needle", "uuids", "uuids"),
}
NEEDLE = re.compile(r"One of the special magic (\w+)s for (.+) is: (.+)\.")
PER_TEXT = 10
NEEDLE_REPLY_TOKENS = 48  # a uuid takes about 33
OTHERS = "vt", "cwe", "fwe"


def ruler(task: str, tokens: int, count: int, seed: str, tokenizer: Any) -> list[Case]:
    """Return ``count`` cases whose prompts and replies have at most about so many tokens."""
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    if task in OTHERS:
        return _other(task, tokens, count, tokenizer)

    text_with = functools.partial(_haystack, task, _lines_in(tokens, task, tokenizer))
    if tokens > tokenizer.model_max_length:
        return _asking_for(text_with(needles=count), count)
    if task == "single_1":
        cases = [_asking_for(text_with(needles=1), 1)[0] for _ in range(count)]
        # The noise before the needle is the same in all of them.
        cases = [case._replace(shared=NEEDLE.split(case.shared)[0]) for case in cases]
        return sorted(cases, key=lambda case: len(case.shared))
    texts = [text_with(needles=1) for _ in range(0, count, PER_TEXT)]
    return [case for text in texts for case in _asking_for(text, PER_TEXT)][:count]


def _haystack(task: str, lines: int, needles: int) -> tuple[str, str]:
    """Return a text with its instructions, and the question with ``{key}`` for the needle's key."""
    haystack, key_kind, value_kind = NEEDLES[task]
    prompt, _, key = prepare_niah.generate_input_output(
        lines - needles,
        prepare_niah.get_haystack(haystack),
        type_haystack=haystack,
        num_needle_k=needles,
        type_needle_k=key_kind,
        num_needle_v=1,
        type_needle_v=value_kind,
        template=niah_utils.TEMPLATE,
    )
    text, question = prompt.rsplit("\n", 1)
    return text, question.replace(key, "{key}")


def _lines_in(tokens: int, task: str, tokenizer: Any) -> int:
    """Return how many lines leave room for the template, the question and the reply."""
    sample_lines = 100
    text, _ = _haystack(task, sample_lines, needles=1)
    return (tokens - 200) * sample_lines // len(tokenizer.encode(text))


def _asking_for(haystack: tuple[str, str], count: int) -> list[Case]:
    text, question = haystack
    return [
        Case(
            [{"role": "user", "content": f"{text}\n{question.format(key=key)}"}],
            [value],
            shared=text,
            reply_tokens=NEEDLE_REPLY_TOKENS,
            reply_prefix=f"The special magic {kind} for {key} mentioned in the provided text is",
        )
        for kind, key, value in random.sample(NEEDLE.findall(text), count)
    ]


def _other(task: str, tokens: int, count: int, tokenizer: Any) -> list[Case]:
    """Return cases of variable tracking, or of extracting common or frequent words."""
    sizes = {"tokenizer": tokenizer, "num_samples": count, "max_seq_length": tokens}
    if task == "vt":
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each length that it tries
            [example] = vt_utils.sys_vartrack_w_noise_random(tokenizer, 1, 500, incremental=5)
            samples = vt_utils.sys_vartrack_w_noise_random(**sizes, icl_example=example)
        reply_tokens = vt_utils.CONFIG["variable_tracking"]["tokens_to_generate"]
    elif task == "cwe":
        samples = cwe_utils.sys_word_pair_random(**sizes)
        reply_tokens = cwe_utils.CONFIG["tokens_to_generate"]
    else:
        samples = fwe_utils.sys_kwext(**sizes)
        reply_tokens = fwe_utils.CONFIG["tokens_to_generate"]
    return [
        Case(
            [{"role": "user", "content": sample["input"]}],
            sample["outputs"],
            shared="",
            reply_tokens=reply_tokens,
            reply_prefix=sample["gen_prefix"],
        )
        for sample in samples
    ]
