"""``sh-compile serve``: an OpenAI-compatible server."""

import os
import socket
from argparse import Namespace

from ..errors import import_extra
from ..generation import CachePool
from ..loading import TokenizerNeed, open_model
from ..progress import is_speaker, say, stage
from ..report import format_bytes
from ..runtime import Engine
from .options import load_options
from .processes import join_processes


def run(args: Namespace) -> None:
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve")
    from .. import server

    key = os.environ.get("SH_COMPILE_API_KEY") if args.api_key is None else args.api_key
    if key == "":
        raise ValueError("the API key is empty")
    listener = _listen(args.host, args.port) if is_speaker() else None  # before time is spent
    with join_processes(args) as processes:
        model = open_model(args.model, load_options(args), TokenizerNeed.TEXT)
        pool = CachePool(model.engine, _max_batch(args, model.engine))
        with stage("Warming up"):
            scheduler = server.new_scheduler(model, pool, is_sharded=args.tensor_parallel)
        if listener is None:
            server.follow(scheduler, processes.broadcast)
            return
        queue = server.RequestQueue()
        inputs = server.InputProcessor(
            model, pool, max_new_tokens=args.max_new_tokens, pins_system_messages=not args.no_pin
        )
        limits = server.Limits(key, args.max_body, pool.max_batch + args.max_queue)
        app = server.build_app(args.name or args.model, inputs, scheduler, queue, limits)
        if model.unapplied_settings:
            say(f"The model's own {', '.join(model.unapplied_settings)} will not be applied.")
        _announce(model.engine, pool.max_batch, listener)
        server.serve(app, listener, scheduler, queue, processes.broadcast)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would come in bursts
    return listener


def _max_batch(args: Namespace, engine: Engine) -> int:
    """Return how many replies run at a time. The memory also has a row for prefilling prompts."""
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
        f"({format_bytes(each * (rows + 1))} with the prompt that is being prefilled)."
    )
    if not engine.layout.recall:
        say("Recall is off, so facts past the budget may be lost and answers made up.")
    say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
