"""The routes."""

import asyncio
import time

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from ..generation import Scheduler
from .guards import Gate, Limits, as_refusal, refusal
from .input_processor import InputProcessor
from .metrics import Metrics
from .protocol import ChatRequest, CompletionRequest
from .request_queue import RequestFailedError, RequestQueue
from .responses import Answer, ChatAnswer, CompletionAnswer, Json

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def build_app(
    name: str, inputs: InputProcessor, scheduler: Scheduler, queue: RequestQueue, limits: Limits
) -> FastAPI:
    app = FastAPI(
        title="sh_compile",
        docs_url=None,
        redoc_url=None,
        max_body_size=limits.body + 1,  # for a body that does not say its length
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(Gate, limits)
    for kind in (RequestValidationError, HTTPException, RequestFailedError, Exception):
        app.add_exception_handler(kind, as_refusal)
    metrics = Metrics(scheduler, inputs.pool, queue)
    watchers = set[asyncio.Task[None]]()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sh_compile"}

    def unknown(model: str) -> Response:
        return refusal(404, f"this server has {name!r}, not {model!r}", "model", "model_not_found")

    async def close_with(connection: Request, number: int) -> None:
        await connection.receive()  # returns when the client has left, or has had its response
        queue.close(number)

    async def answer(
        request: ChatRequest | CompletionRequest, connection: Request, form: type[Answer]
    ) -> Response:
        if request.model is not None and request.model != name:
            return unknown(request.model)
        if len(queue) >= limits.requests:
            metrics.queue_full.inc()
            return refusal(429, "the queue is full: try again later", code="rate_limit_exceeded")
        number = queue.open()
        since = time.monotonic()
        watchers.add(watcher := asyncio.create_task(close_with(connection, number)))
        watcher.add_done_callback(watchers.discard)
        try:
            requests = await asyncio.to_thread(inputs.process, number, request)
        except ValueError as error:
            return refusal(400, str(error))
        tokens = metrics.watch(requests, queue.generate(requests), since)
        shaped = form(name, requests, inputs.tokenizer)
        if not request.stream:
            return JSONResponse(await shaped.whole(tokens))
        events = shaped.events(tokens, request.stream_options.include_usage)
        return StreamingResponse(events, headers=UNBUFFERED, media_type="text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest, connection: Request) -> Response:
        return await answer(request, connection, ChatAnswer)

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest, connection: Request) -> Response:
        return await answer(request, connection, CompletionAnswer)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        return JSONResponse(card) if model == name else unknown(model)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def measured() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app
