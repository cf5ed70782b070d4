"""``sh-compile serve``: an OpenAI-compatible server."""

import ipaddress
import os
import socket
from argparse import Namespace

from ..errors import import_extra
from ..generation import SPARE_ROWS, CachePool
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

    keys = _api_keys(args)
    listener = _listen(args.host, args.port) if is_speaker() else None  # before time is spent
    with join_processes(args) as processes:
        model = open_model(args.model, load_options(args), TokenizerNeed.TEXT)
        pool = CachePool(model.engine, *_divide_memory(args, model.engine))
        speculate = model.default_params().updated({"speculate": args.speculate}).speculate
        with stage("Warming up"):
            scheduler = server.new_scheduler(
                model, pool, is_sharded=args.tensor_parallel, speculate=speculate
            )
        if listener is None:  # a rank other than the first
            server.follow(scheduler, processes.broadcast)
            return
        queue = server.RequestQueue()
        inputs = server.InputProcessor(
            model,
            max_new_tokens=args.max_new_tokens,
            pins_system_messages=not args.no_pin,
            speculate=speculate,
        )
        settings = server.ServerSettings(
            model_name=args.name or args.model,
            api_keys=keys,
            max_body=args.max_body,
            max_requests=pool.max_batch + args.max_queue,
        )
        app = server.build_app(settings, inputs, scheduler, queue)
        if model.unapplied_settings:
            say(f"The model's own {', '.join(model.unapplied_settings)} will not be applied.")
        _announce(pool, listener)
        server.serve(app, listener, scheduler, queue, processes.broadcast)


def _api_keys(args: Namespace) -> tuple[str, ...]:
    """Return the keys that clients may give. Only a server on loopback has none by default."""
    if args.no_api_key:
        return ()
    keys = args.api_key
    if keys is None:
        keys = []
        if "SH_COMPILE_API_KEY" in os.environ:
            keys.append(os.environ["SH_COMPILE_API_KEY"])
        if "SH_COMPILE_API_KEYS" in os.environ:
            keys += os.environ["SH_COMPILE_API_KEYS"].split() or [""]  # a blank one is refused
    if not all(key.strip() for key in keys):
        raise ValueError("the API key is empty")
    if not keys and not _is_loopback(args.host):
        raise ValueError(
            f"other machines could reach --host {args.host!r}, so the server needs an API key: "
            "give --api-key or set SH_COMPILE_API_KEY, or give --no-api-key to answer anyone"
        )
    return tuple(dict.fromkeys(keys))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"  # any other name may lead anywhere


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would come in bursts
    return listener


def _divide_memory(args: Namespace, engine: Engine) -> tuple[int, int]:
    """Return the rows for replies, and those kept for checkpoints. One more is for prefilling."""
    if args.memory is None:
        return args.max_batch, SPARE_ROWS
    least = 2 * engine.unsharded.nbytes
    if args.memory < least:
        raise ValueError(
            f"--memory {format_bytes(args.memory)} is too little: one reply and one prompt take "
            f"{format_bytes(least)}. Give more, or lower the budget."
        )
    rows = args.memory // engine.unsharded.nbytes - 1
    spare_rows = min(SPARE_ROWS, rows // 3)
    return rows - spare_rows, spare_rows


def _announce(pool: CachePool, listener: socket.socket) -> None:
    engine = pool.engine
    each = engine.unsharded.nbytes
    host, port = listener.getsockname()[:2]
    say(
        f"Conversations that fit: {pool.max_batch}, at {format_bytes(each)} each whatever their "
        f"length ({format_bytes(each * pool.num_rows)} with the rows for prompts and checkpoints)."
    )
    if not engine.layout.recall:
        say("Recall is off, so facts past the budget may be lost and answers made up.")
    say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
