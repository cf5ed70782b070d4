"""Damage a saved cache, a plan, an export or a saved folder, and see whether that is noticed."""

import functools
import random
import shutil
import tempfile
import traceback
from pathlib import Path

import torch

import sh_compile
from sh_compile.generation import Tokenizer
from .. import models, zoo
from ..promises import random_ids

RIGHT = "right"
REFUSED = "refused"
ALLOWED = RIGHT, REFUSED
FOLDERS = "export", "saved"
CHAT = [{"role": "user", "content": "Who came, and when? Ça va: 1 + 1"}]
TOKENS = random_ids(2, 70)


def write_files(folder, saved=True):
    """Write a model's files in ``own``, and a fine-tune's with other budgets in ``other``."""
    for name, first in (("own", 40), ("other", 44)):
        model = zoo.build("llama", vocab_size=257)
        model.model.layers[0].mlp.up_proj.weight.data += 0.01 * (name == "other")
        (place := folder / name).mkdir()
        sh_compile.Plan([[first] * 2, [48] * 2], 4).save(place / "plan.json")
        lm = sh_compile.transform(model, place / "plan.json", backend="eager", recall=True)
        sh_compile.export_onnx(lm, place / "export", models.byte_tokenizer())
        if saved:
            lm.save_pretrained(place / "saved", models.byte_tokenizer())
        lm(TOKENS[:, :60], cache=lm.new_cache(2, pin=3)).cache.save(place / "cache")
    return folder


@functools.cache
def _exported(folder):
    return sh_compile.load_onnx(folder / "own" / "export")


def _use(kind, path, folder):
    """Return all that a user would get from a file or a folder."""
    if kind == "plan.json":
        return sh_compile.Plan.load(path)
    lm = sh_compile.load(path) if kind in FOLDERS else _exported(folder)
    cache = lm.load_cache(path if kind == "cache" else folder / "own" / "cache")
    output = lm.generate(
        TOKENS,
        attention_mask=TOKENS > 0,
        cache=cache,
        max_new_tokens=3,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answers = [output.sequences.tolist(), torch.stack(output.logits).tolist(), lm.report]
    if kind in FOLDERS:
        tokenizer = Tokenizer.read(path)
        answers += [tokenizer.encode(tokenizer.render(CHAT)), tokenizer.decode(range(257), True)]
        answers += [lm.generation_config.to_dict(), lm.config.to_diff_dict()]
    return answers


_expected = functools.cache(lambda kind, folder: _use(kind, folder / "own" / kind, folder))


def _damage(path, others, chance):
    data = bytearray(path.read_bytes())
    # Half the time in the first bytes, where the headers are.
    at = chance.randrange(min(len(data), chance.choice([len(data), 9000])))
    how = chance.choice(["flip"] * 4 + ["zero", "cut", "swap", "remove"])
    if how == "flip":
        data[at] ^= 1 << chance.randrange(8)
    elif how == "zero":
        data[at : at + 64] = bytes(len(data[at : at + 64]))
    elif how == "cut":
        del data[at:]
    elif how == "swap":
        data = chance.choice(others).read_bytes()
    if how == "remove":
        path.unlink()
    else:
        path.write_bytes(data)
    return f"{how} at {at} of {path.name}"


@torch.no_grad()
def verdict(folder, seed):
    chance = random.Random(seed)
    kinds = ["plan.json", "cache", "export", "export", "saved"]
    kind = chance.choice([kind for kind in kinds if (folder / "own" / kind).exists()])
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder / "own", Path(scratch, "own"))
        files = sorted(p for p in copy.rglob("*") if p.is_file())
        own = [p for p in files if copy / kind in (p, p.parent)]
        path = chance.choice(own + [p for p in own if p.name == "manifest.json"] * 3)
        # Another whole plan is as good a plan, so that alone is swapped only for other files.
        namesake = folder / "other" / path.relative_to(copy)
        namesakes = [] if kind == "plan.json" else [namesake] * len(files)
        what = _damage(path, files + namesakes, chance)
        expected = _expected(kind, folder)
        try:
            result = _use(kind, copy / kind, folder)
        except ValueError as error:
            return REFUSED if str(copy / kind) in str(error) else f"{what}: unnamed in {error}"
        except Exception:
            return f"{what}: {traceback.format_exc()}"
    return RIGHT if result == expected else f"{what}: a wrong result"


def attempt(folder, seed):
    if (found := verdict(folder, seed)) in ALLOWED:
        return found
    print(f"seed {seed}: {found}", flush=True)
    return "FAILED"
