"""``sh-compile inspect``: the report, the graphs, and what is kept of a text."""

import json
import math
from argparse import Namespace
from dataclasses import asdict

from ..compiler import CompileOptions
from ..evaluation import plots, retention
from ..evaluation.quality import cut_passages
from ..files import check_distinct
from ..integrations.factory import build_model
from ..integrations.hub import load_tokenizer
from ..loading.with_torch import analyse_original
from ..passes import show_graph
from ..progress import say, stage
from ..report import format_table
from .options import compile_options, load_options, passage_length
from .text import read_text


def run(args: Namespace) -> None:
    settings = CompileOptions.checked(**compile_options(args, backend="eager"))
    if args.plot and not args.text:
        raise ValueError("--plot needs --text")
    if args.plot:
        plots.check_can_plot(args.plot)
        check_distinct([args.plot], [args.text])
    text = args.text and read_text(args.text)
    program = analyse_original(args.model, load_options(args))
    lm = build_model(program, settings)
    content = lm.report.to_dict()
    sections = [str(lm.report)]

    if text:
        length = passage_length(args, lm.engine.layout.mean_budget, program.bounds.longest)
        tokenizer = load_tokenizer(args.model, args.trust_remote_code)
        (tokens,) = cut_passages(tokenizer, text, length, 1, shorten=not args.length)
        lm.engine.bounds.check(len(tokens))
        with stage(f"Prefilling {len(tokens)} tokens"):
            layers = retention.persistence(program, tokens)
            if args.plot:
                title = f"{args.model}, {lm.report.policy}"
                plots.plot_retention(retention.kept_over_time(lm, tokens), layers, title, args.plot)
        content["persistence"] = [
            {name: None if math.isnan(x) else x for name, x in asdict(layer).items()}
            for layer in layers
        ]
        rows = [[str(i), f"{x.ratio:.3f}", f"{x.pivotal:.3f}"] for i, x in enumerate(layers)]
        sections.append(format_table([["site", "persistence ratio", "share pivotal"], *rows]))
        if args.plot:
            say(f"Wrote {args.plot}")

    assert lm.graph_module is not None
    for when, graph in (("before", program.model.path.graph), ("after", lm.graph_module)):
        if args.graph in (when, "both"):
            content[f"graph_{when}"] = show_graph(graph)
            sections.append(f"# The graph {when} rewriting\n{content[f'graph_{when}']}")
    print(json.dumps(content, indent=1) if args.json else "\n\n".join(sections))
