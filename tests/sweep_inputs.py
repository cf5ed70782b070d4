"""Try transformers' sequence-to-sequence and image-text-to-text types, for docs/inputs.md.

    python -m tests.sweep_inputs [TYPE ...] [--again] [--jobs N] [--export]

The exit status is 1 if a type neither works nor is refused.
"""

import functools
import os
import tempfile
from collections import defaultdict

os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}

import torch
import transformers

import sh_compile
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from . import media, tiny
from .promises import MAX_KL, assert_close, assert_works, mean_kl, random_ids
from .sweeping import BUDGET, attempt, parser_for, sweep

KINDS = {"AutoModelForSeq2SeqLM": tiny.SEQ2SEQ, "AutoModelForImageTextToText": tiny.WITH_IMAGES}
WORKS = "works"
TEXT_ONLY = "text works, the rest is refused"
UNTRIED = "text works"
BY_TOKEN = "input_ids", "attention_mask", *media.MARKED
# Their positions number the images of the whole batch, so a row alone is another input.
COUNTS_IMAGES = ("hunyuan_vl",)
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "num_beams": 1}


def budgeted(program, budget):
    return build_model(program, CompileOptions.checked(budget, backend="eager"))


def with_encoder(model):
    """The transformed model, its inputs, and the check of them."""
    mask = torch.arange(11) < torch.tensor([[11], [6]])
    text = {"input_ids": random_ids(2, 11), "attention_mask": mask.long()}
    given = media.inputs(model) if model.config.model_type in tiny.WITH_IMAGES else text
    return budgeted(analyse(model), BUDGET), given, check_encoder


def with_multimodal(model):
    program = analyse(model)
    assert_works(model, budgeted(program, BUDGET), BUDGET)
    if (given := media.inputs(model)) is None:
        return None, None, lambda *_: UNTRIED
    return budgeted(program, given["input_ids"].shape[1] + 8), given, check_multimodal


def check_encoder(model, lm, given):
    tokens = random_ids(2, 4 * BUDGET, seed=1)
    first = lm(**given, decoder_input_ids=tokens[:, : BUDGET - 1])
    last = lm(decoder_input_ids=tokens[:, BUDGET - 1 : BUDGET], cache=first.cache)
    expected = model(**given, decoder_input_ids=tokens[:, :BUDGET], use_cache=False).logits
    assert_close(torch.cat([first.logits, last.logits], 1), expected)
    assert torch.equal(*(m.generate(**given, **GREEDY) for m in (lm, model))), "tokens differ"
    together = lm(**given, decoder_input_ids=tokens).logits
    alone = lm(**media.row_of(given, 1), decoder_input_ids=tokens[1:]).logits
    assert mean_kl(together[1:], alone) <= MAX_KL, "a row depends on its batch"
    return WORKS


def check_multimodal(model, lm, given):
    shown = given["attention_mask"].bool()
    try:
        logits = lm(**given).logits
    except ValueError as error:
        assert "is not supported" in str(error)
        return TEXT_ONLY
    tokens = lm.generate(**given, **GREEDY)
    if model.config.model_type in COUNTS_IMAGES:
        assert_close(logits[shown], model(**given).logits[shown])
        assert tokens.equal(model.generate(**given, **GREEDY)), "tokens differ"
        return WORKS
    for row, own in enumerate(shown):  # alone, since Llama 4 counts padding among its positions
        alone = media.row_of(given, row)
        alone |= {name: x[:, own] for name, x in alone.items() if name in BY_TOKEN}
        assert_close(logits[row, own], model(**alone).logits[0])
        assert tokens[row, -8:].equal(model.generate(**alone, **GREEDY)[0, -8:]), "tokens differ"
    return WORKS


def check_runs(model):
    """On ids alone, or else with an image."""
    ids = random_ids(2, 9)
    has_encoder = model.config.is_encoder_decoder
    try:
        model(input_ids=ids, **({"decoder_input_ids": ids} if has_encoder else {}))
    except Exception:
        if media.inputs(model) is None:
            raise


@torch.no_grad()
def try_type(name, exports):
    try:
        model = tiny.build(name)
        check_runs(model)
    except Exception as error:
        return {"torch": {"status": "not built", "detail": repr(error)}}
    found = []

    def with_torch():
        found.extend((with_encoder if model.config.is_encoder_decoder else with_multimodal)(model))
        lm, given, check = found
        return check(model, lm, given)

    def with_onnx():
        lm, given, check = found
        with tempfile.TemporaryDirectory() as folder:
            sh_compile.export_onnx(lm, folder, example=given)
            return check(model, sh_compile.load(folder), given)

    result = {"torch": attempt(with_torch)}
    exports &= result["torch"]["detail"] == WORKS
    return result | ({"onnx": attempt(with_onnx)} if exports else {})


def tables(results):
    lines = [f"Swept with torch {torch.__version__} and transformers {transformers.__version__}."]
    for auto, names in KINDS.items():
        found = defaultdict(list)
        for name in sorted(names):
            status, detail = results[name]["torch"].values()
            found[detail if status == "works" else status].append(name)
        lines += [f"\n| `{auto}` | of {len(names)} | types |", "|---|---|---|"]
        for outcome in (WORKS, UNTRIED, TEXT_ONLY, "refused", "not built", "FAILED"):
            if own := found[outcome]:
                lines.append(f"| {outcome} | {len(own)} | {', '.join(own)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    types = sorted({name for names in KINDS.values() for name in names})
    parser = parser_for(__doc__, types)
    parser.add_argument("--export", action="store_true", help="also try ONNX, in thrice the time")
    args = parser.parse_args()
    work = functools.partial(try_type, exports=args.export)
    sweep(args, types, work, "exports" if args.export else "inputs", "inputs.md", tables)
