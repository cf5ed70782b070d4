"""What a cache for a fifth of the tokens costs a model that describes images (docs/inputs.md).

    pip install scikit-image  # for its sample images
    python benchmarks/images.py [IMAGE ...]

Each setting is fed the original's own answer, and is compared with it token by token.
"""

import argparse
import functools
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.model import BudgetedModel
from sh_compile.report import format_table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."
POLICIES = "merge", "window"
GREEDY = {"max_new_tokens": 64, "do_sample": False}
BLIND = "the original, without the image"


def samples() -> list[Path]:
    """Return scikit-image's samples, with only the first of two views or forms of one image."""
    folder = Path(find_spec("skimage").origin).with_name("data")
    found = sorted(path for path in folder.iterdir() if path.suffix in (".png", ".jpg"))
    return [path for path in found if not path.stem.endswith(("_right", "_RGB"))]


def answer(model: torch.nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the prompt's embeddings, for reuse, and the reply's ids and logits."""
    given = []
    with model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: given.append(kwargs["inputs_embeds"]), with_kwargs=True
    ):
        out = model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True)
    return given[0], out.sequences[:, given[0].shape[1] :], torch.cat(out.logits)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path)
    images = parser.parse_args().images or samples()
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    program = analyse(model)
    logits = defaultdict(list)
    lengths = []
    decode = functools.partial(processor.decode, skip_special_tokens=True)

    def chat(*content: dict[str, str]) -> str:
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}]
        return processor.apply_chat_template(messages, add_generation_prompt=True)

    @functools.cache
    def budgeted(budget: int, policy: str) -> BudgetedModel:
        return build_model(
            program, CompileOptions.checked(budget, policy, backend="eager", recall=False)
        )

    blind = processor.tokenizer(chat(), return_tensors="pt").input_ids
    for path in images:
        image = Image.open(path).convert("RGB")
        inputs = processor(text=chat({"type": "image"}), images=[image], return_tensors="pt")
        prompt, ids, expected = answer(model, inputs)
        lengths.append(prompt.shape[1])
        logits[None].append(expected)
        logits[BLIND].append(model(torch.cat([blind, ids[:, :-1]], 1)).logits[0, -len(expected) :])
        for policy in reversed(POLICIES):
            lm = budgeted(lengths[-1] // 5, policy)
            prefilled = lm(inputs_embeds=prompt, logits_to_keep=1)
            forced = lm(ids[:, :-1], cache=prefilled.cache.clone())
            logits[policy] += [prefilled.logits[0], forced.logits[0]]
        # The loop ends on the first policy, which also generates an answer of its own.
        own = lm.generate(inputs_embeds=prompt, cache=prefilled.cache, **GREEDY)
        print(
            f"{path.name}\n  original:{decode(ids[0])!r}\n  a fifth: {decode(own[0])!r}", flush=True
        )

    p = torch.cat(logits.pop(None)).double().log_softmax(1)
    rows = [["setting", "mean KL", "same next token"]]
    for name in (*POLICIES, BLIND):
        q = torch.cat(logits[name]).double().log_softmax(1)
        kl = (p.exp() * (p - q)).sum(1).mean()
        same = (p.argmax(1) == q.argmax(1)).double().mean()
        rows.append([name, f"{kl:.3f}", f"{same:.1%}"])
    prompts = f"prompts of {min(lengths)} to {max(lengths)} tokens"
    print(f"{len(images)} images, {prompts}, {len(p)} answer tokens\n{format_table(rows)}")


if __name__ == "__main__":
    main()
