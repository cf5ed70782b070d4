"""Weights read a part at a time, against those that transformers loads."""

import json
from pathlib import Path

import pytest
import torch

from sh_compile.frontend.hf.checkpoint import Checkpoint
from sh_compile.integrations import hub
from .. import models, zoo

CPU = torch.device("cpu")


def saved(name, folder):
    zoo.build(name).save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    return hub.load_meta_model(str(folder), torch.float32)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "qwen2_moe"])
def test_every_weight_of_a_checkpoint_in_several_files(name, tmp_path):
    checkpoint = Checkpoint(saved(name, tmp_path), CPU)
    expected = dict(models.pretrained(tmp_path).named_parameters())
    stand_ins = dict(checkpoint.model.named_parameters())
    assert stand_ins.keys() == expected.keys()
    for key, stand_in in stand_ins.items():
        assert stand_in.ndim == 1 or stand_in.untyped_storage().nbytes() == 4
        assert torch.equal(checkpoint.read(stand_in, None), expected[key])
        assert torch.equal(checkpoint.read(stand_in, lambda x: x[..., 1:]), expected[key][..., 1:])
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any("experts.1." in key for key in stored) == (name in ("mixtral", "qwen2_moe"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut short")])
def test_a_missing_or_truncated_part_is_named(damage, tmp_path):
    model = saved("llama", tmp_path)
    damage(part := sorted(tmp_path.glob("*.safetensors"))[2])
    with pytest.raises(ValueError, match=part.name):
        Checkpoint(model, CPU)
