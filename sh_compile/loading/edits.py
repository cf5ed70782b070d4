"""Accepting a user's edits to the template, tokenizer or settings of a saved or exported folder."""

import importlib.util
from pathlib import Path

from ..files import PathLike, parse_json
from ..generation import GENERATION_CONFIG, TOKENIZER, SamplingParams, Tokenizer
from ..layout.formats.editable import without_marks
from ..layout.formats.folders import read_manifest, record_edits

CONFIGS = ("config.json", GENERATION_CONFIG)
CHAT = [{"role": "user", "content": "Hello"}]


def accept_edits(folder: PathLike) -> dict[str, str]:
    """Check the files that you have edited in a folder, and record them so that it opens again.

    Returns how each differed from what was written. If one cannot be used, nothing is recorded.
    """
    differences = read_manifest(folder).differences(folder)
    if not differences:
        return {}
    for name in (*CONFIGS, *differences):
        path = Path(folder, name)
        if name in CONFIGS or (path.suffix == ".json" and path.exists()):
            if not isinstance(parse_json(path), dict):
                raise ValueError(f"{path} holds no JSON object")
    settings = parse_json(Path(folder, GENERATION_CONFIG))
    try:
        SamplingParams.from_config(settings)
    except ValueError as error:
        raise ValueError(f"{Path(folder, GENERATION_CONFIG)} is not valid: {error}") from error
    if Path(folder, TOKENIZER).exists():
        with without_marks(folder) as plain:
            tokenizer = Tokenizer.read(plain)
        if tokenizer.template is not None:
            tokenizer.render(CHAT)
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        from .with_torch import check_in_transformers  # which takes seconds to import

        check_in_transformers(folder, CHAT if set(differences) - set(CONFIGS) else None)
    return record_edits(folder)
