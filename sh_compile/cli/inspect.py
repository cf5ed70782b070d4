"""``sh-compile inspect``: print the compiler's report, the graphs, and what a policy keeps.

A *site* is one attention operation in the graph, usually one for each layer. Its *persistence* says
how far the tokens that drew much attention early in a text draw it again later.
"""

import json
import math
from argparse import Namespace
from dataclasses import asdict

from ..compiler import CompileOptions, Program
from ..evaluation import plots, retention
from ..evaluation.quality import cut_passages
from ..files import check_distinct
from ..integrations.factory import build_model
from ..integrations.hub import load_tokenizer
from ..integrations.model import BudgetedModel
from ..loading.with_torch import analyse_original
from ..passes import show_graph
from ..progress import say, stage
from ..report import format_table
from .options import compile_options, load_options, passage_length
from .text import read_text


def run(args: Namespace) -> None:
    options = CompileOptions.checked(**compile_options(args, backend="eager"))
    if args.plot and not args.text:
        raise ValueError("--plot needs --text")
    if args.plot:
        plots.check_can_plot(args.plot)
        check_distinct([args.plot], [args.text])
    text = args.text and read_text(args.text)
    program = analyse_original(args.model, load_options(args))
    lm = build_model(program, options, trust_remote_code=args.trust_remote_code)
    content = lm.report.to_dict()
    sections = [str(lm.report)]

    if text:
        sites = _measure_retention(args, program, lm, text)
        content["persistence"] = [_to_json(site) for site in sites]
        sections.append(_format_persistence(sites))

    assert lm.graph_module is not None
    graphs = {"before": program.model.path.graph, "after": lm.graph_module}
    for when, graph in graphs.items():
        if args.graph in (when, "both"):
            listing = show_graph(graph)
            content[f"graph_{when}"] = listing
            sections.append(f"# The graph {when} rewriting\n{listing}")
    print(json.dumps(content, indent=1) if args.json else "\n\n".join(sections))


def _measure_retention(
    args: Namespace, program: Program, lm: BudgetedModel, text: str
) -> list[retention.Persistence]:
    """Return each attention site's persistence on the text's start, and write any ``--plot``."""
    length = passage_length(args, lm.engine.layout.mean_budget, program.bounds.longest)
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
    (tokens,) = cut_passages(tokenizer, text, length, count=1, shorten=not args.length)
    lm.engine.bounds.check(len(tokens))
    with stage(f"Prefilling {len(tokens)} tokens"):
        sites = retention.persistence(program, tokens)
        if args.plot:
            kept = retention.kept_over_time(lm, tokens)
            plots.plot_retention(kept, sites, f"{args.model}, {lm.report.policy}", args.plot)
    if args.plot:
        say(f"Wrote {args.plot}")
    return sites


def _to_json(site: retention.Persistence) -> dict[str, float | None]:
    """Return the fields, with None in place of NaN, which JSON lacks."""
    return {name: None if math.isnan(value) else value for name, value in asdict(site).items()}


def _format_persistence(sites: list[retention.Persistence]) -> str:
    rows = [["site", "persistence ratio", "share pivotal"]]
    for index, site in enumerate(sites):
        rows.append([str(index), f"{site.ratio:.3f}", f"{site.pivotal:.3f}"])
    return format_table(rows)
