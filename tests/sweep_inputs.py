"""Try transformers' sequence-to-sequence and image-text-to-text types, for docs/inputs.md.

    python -m tests.sweep_inputs [TYPE ...] [--again] [--jobs N]

The exit status is 1 if a type neither works nor is refused.
"""

import os
from collections import defaultdict

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

from sh_compile.compiler import Settings, analyse
from sh_compile.integrations.model import BudgetedModel
from . import tiny
from .promises import MAX_KL, assert_close, assert_works, mean_kl, random_ids
from .sweeping import BUDGET, attempt, parser_for, sweep

KINDS = {
    AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
WORKS, TEXT_ONLY, UNTRIED = "works", "text works, the rest is refused", "text works"
BY_TOKEN = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "num_beams": 1}


def budgeted(program, budget):
    return BudgetedModel.build(program, Settings.checked(budget, backend="eager"))


def check_encoder_decoder(model):
    lm, tokens = budgeted(analyse(model), BUDGET), random_ids(2, 4 * BUDGET, seed=1)
    mask = torch.arange(11) < torch.tensor([[11], [6]])
    given = {"input_ids": random_ids(2, 11), "attention_mask": mask.long()}
    first = lm(**given, decoder_input_ids=tokens[:, : BUDGET - 1])
    last = lm(decoder_input_ids=tokens[:, BUDGET - 1 : BUDGET], cache=first.cache)
    expected = model(**given, decoder_input_ids=tokens[:, :BUDGET], use_cache=False).logits
    assert_close(torch.cat([first.logits, last.logits], 1), expected)
    assert torch.equal(*(m.generate(**given, **GREEDY) for m in (lm, model))), "tokens differ"
    together = lm(**given, decoder_input_ids=tokens).logits
    alone = lm(**{name: x[1:] for name, x in given.items()}, decoder_input_ids=tokens[1:]).logits
    assert mean_kl(together[1:], alone) <= MAX_KL, "a row depends on its batch"
    return WORKS


def check_decoder(model):
    program = analyse(model)
    assert_works(model, budgeted(program, BUDGET), BUDGET)
    if (given := tiny.inputs(model)) is None:
        return UNTRIED
    shown = given["attention_mask"].bool()
    lm = budgeted(program, shown.shape[1] + 8)
    try:
        logits = lm(**given).logits
    except ValueError as error:
        assert "is not supported" in str(error)
        return TEXT_ONLY
    tokens = lm.generate(**given, **GREEDY)
    for row, own in enumerate(shown):  # alone, since Llama 4 counts padding among its positions
        alone = {name: x.chunk(2)[row] for name, x in given.items()}
        alone |= {name: x[:, own] for name, x in alone.items() if name in BY_TOKEN}
        assert_close(logits[row, own], model(**alone).logits[0])
        assert tokens[row, -8:].equal(model.generate(**alone, **GREEDY)[0, -8:]), "tokens differ"
    return WORKS


@torch.no_grad()
def try_type(name):
    try:
        model = tiny.build(name, next(auto for auto, names in KINDS.items() if name in names))
        ids, has_encoder = random_ids(2, 9), model.config.is_encoder_decoder
        model(input_ids=ids, **({"decoder_input_ids": ids} if has_encoder else {}))
    except Exception as error:
        return {"torch": {"status": "not built", "detail": repr(error)}}
    check = check_encoder_decoder if has_encoder else check_decoder
    return {"torch": attempt(lambda: check(model))}


def tables(results):
    lines = [f"Swept with torch {torch.__version__} and transformers {transformers.__version__}."]
    for auto, names in KINDS.items():
        found = defaultdict(list)
        for name in sorted(names):
            status, detail = results[name]["torch"].values()
            found[detail if status == "works" else status].append(name)
        lines += [f"\n| `{auto.__name__}` | of {len(names)} | types |", "|---|---|---|"]
        for outcome in (WORKS, UNTRIED, TEXT_ONLY, "refused", "not built", "FAILED"):
            if own := found[outcome]:
                lines.append(f"| {outcome} | {len(own)} | {', '.join(own)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    types = sorted({name for names in KINDS.values() for name in names})
    sweep(parser_for(__doc__, types).parse_args(), types, try_type, "inputs", "inputs.md", tables)
