"""``sh-compile serve``: an OpenAI-compatible server."""

import os
import socket
from argparse import Namespace

from ..errors import import_extra
from ..generation import unknown_defaults
from ..progress import is_speaker, say, stage
from ..report import format_bytes
from ..runtime import Engine
from . import folders
from .hosts import open_host


def run(args: Namespace) -> None:
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve")
    from .. import server

    key = os.environ.get("SH_COMPILE_API_KEY") if args.api_key is None else args.api_key
    if key == "":
        raise ValueError("the API key is empty")
    args.recall = _wants_recall(args)
    listener = _listen(args.host, args.port) if is_speaker() else None  # before time is spent
    with open_host(args) as host:
        tokenizer = host.tokenizer()
        engine = host.engine()
        config = host.generation_config()
        rows = _rows(args, engine)
        exchange = server.Exchange()
        scheduler = server.Scheduler(
            engine, tokenizer, rows, exchange.tell, not args.tensor_parallel
        )
        with stage("Warming up"):
            scheduler.warm_up()
        if listener is None:
            return server.follow(scheduler, host.broadcast)
        intake = server.Intake(engine, tokenizer, config, args.max_new_tokens, not args.no_pin)
        limits = server.Limits(key, args.max_body, rows + args.max_queue)
        app = server.build_app(args.name or args.model, intake, scheduler, exchange, limits)
        if unknown := unknown_defaults(config):
            say(f"The model's own {', '.join(unknown)} will not be applied.")
        _announce(engine, rows, listener)
        server.serve(app, listener, scheduler, exchange, host.broadcast)


def _wants_recall(args: Namespace) -> bool:
    if not folders.is_ours(args.model):
        return not args.no_recall
    if args.no_recall and folders.checked_manifest(args).layout.recall:
        raise ValueError(f"--no-recall does not apply to {args.model}: its settings are fixed")
    return False


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would come in bursts
    return listener


def _rows(args: Namespace, engine: Engine) -> int:
    """Beside these, one more reads prompts."""
    if args.memory is None:
        return args.max_batch
    if args.memory < (least := 2 * engine.unsharded.nbytes):
        raise ValueError(
            f"--memory {format_bytes(args.memory)} is too little: one reply and one prompt take "
            f"{format_bytes(least)}. Give more, or lower the budget."
        )
    return args.memory // engine.unsharded.nbytes - 1


def _announce(engine: Engine, rows: int, listener: socket.socket) -> None:
    each = engine.unsharded.nbytes
    host, port = listener.getsockname()[:2]
    say(
        f"Conversations that fit: {rows}, at {format_bytes(each)} each whatever their length "
        f"({format_bytes(each * (rows + 1))} with the prompt that is being read)."
    )
    if not engine.layout.recall:
        say("Recall is off, so facts past the budget may be lost and answers made up.")
    say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
