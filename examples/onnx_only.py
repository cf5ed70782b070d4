"""Generate from an exported folder with numpy, onnxruntime and tokenizers alone.

python examples/onnx_only.py FOLDER PROMPT [NEW_TOKENS]
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

folder = Path(sys.argv[1])
prompt = sys.argv[2]
new_tokens = int(sys.argv[3]) if len(sys.argv) > 3 else 32
manifest = json.loads((folder / "manifest.json").read_text())
layout = manifest["layout"]
step = manifest["step"]
limit = manifest["report"]["limit"]
session = functools.cache(lambda file: ort.InferenceSession(folder / file))

state = {}  # for one row
cache_tensors = [tensor for group in layout["groups"] for tensor in group["tensors"]]
for tensor in cache_tensors + layout["carried"]:
    state[tensor["name"]] = np.zeros([1, *tensor["shape"]], tensor["dtype"])
    if tensor["initial"] == "slot":
        state[tensor["name"]][:] = np.arange(tensor["shape"][1])


def make_room(seen: int) -> int:
    """Evict where it is due, and return how many tokens the next step may take."""
    room = step["max_tokens"]
    chunk = layout["chunk"]
    for entry in manifest["evictions"]:
        group = layout["groups"][entry["group"]]
        past = seen - group["slots"]
        if past >= 0 and past % chunk == 0:
            names = {t["name"].partition("_")[2]: t["name"] for t in group["tensors"]}
            inputs = {field: state[name][0] for field, name in names.items()}
            evict = session(entry["later" if past else "first"])
            results = evict.run(None, inputs | {"seen": np.array([seen])})
            state.update(zip(names.values(), (x[None] for x in results), strict=True))
        room = min(room, -past if past < 0 else chunk - past % chunk)
    return room


def feed(tokens: list[int], seen: int) -> np.ndarray:
    """Add tokens to the state, and return the last one's logits."""
    if limit and seen + len(tokens) > limit["tokens"]:
        sys.exit(f"too long: {limit['reason']}")
    while tokens:
        count = min(make_room(seen), len(tokens))
        given = {"tokens": [tokens[:count]], "seen": [seen], "count": [count], "pick": [count - 1]}
        given["start"] = [seen]  # only an export with recall asks for it
        available = state | given
        inputs = {spec["name"]: np.asarray(available[spec["name"]]) for spec in step["inputs"]}
        logits, *results = session(step["file"]).run(None, inputs)
        for output, result in zip(step["outputs"][1:], results, strict=True):
            state[output["name"].removeprefix("new_")] = result
        tokens = tokens[count:]
        seen += count
    return logits[0]


tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
ends = np.ravel(json.loads((folder / "generation_config.json").read_text()).get("eos_token_id"))
ids = tokenizer.encode(prompt).ids
new = [int(feed(ids, 0).argmax())]
while len(new) < new_tokens and new[-1] not in ends:
    new.append(int(feed(new[-1:], len(ids) + len(new) - 1).argmax()))
print(tokenizer.decode(new))
