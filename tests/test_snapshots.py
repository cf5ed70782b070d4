"""Whole rewritten graphs, as text. ``make snapshots`` renews them.

They are of plain modules, whose graphs do not change with transformers.
"""

from pathlib import Path

import pytest

import sh_compile
from sh_compile import Plan, passes

from . import plain

CASES = {
    "learned_positions": (lambda: plain.nano(layers=1), {}),
    "rope_grouped_queries": (lambda: plain.rotary(layers=1), {"policy": "scissorhands"}),
    "plan_4_bits": (lambda: plain.rotary(layers=1), {"budget": Plan([[20, 28]], 4), "kv_bits": 4}),
    "ring": (lambda: plain.Decoder(plain.windowed(8), layers=1), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_snapshot(name, request):
    build, settings = CASES[name]
    lm = sh_compile.transform(build(), **{"budget": 24, "backend": "eager", **settings})
    text = passes.show_graph(lm.graph_module) + "\n"
    path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    if request.config.getoption("--renew"):
        path.write_text(text)
    assert text == path.read_text()
