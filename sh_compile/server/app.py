"""The HTTP routes, and the life of a request from its body to its response."""

import asyncio
import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from ..generation import CachePool, Scheduler
from .body import parse_body, read_body
from .chat_responses import ChatResponseBuilder
from .completion_responses import CompletionResponseBuilder
from .errors import ApiError, handle_error, shortened
from .guards import GuardMiddleware, ServerSettings
from .input_processor import InputProcessor
from .metrics import Metrics
from .protocol import ChatRequest, CompletionRequest
from .request_queue import RequestQueue
from .responses import Json, ResponseBuilder

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
SCHEMA_PATH = "#/components/schemas/{model}"

BodyType = type[ChatRequest] | type[CompletionRequest]


def build_app(
    settings: ServerSettings, inputs: InputProcessor, scheduler: Scheduler, queue: RequestQueue
) -> FastAPI:
    """Return the application. Another thread must run the scheduler on the queue's commands."""
    app = FastAPI(
        title="sh_compile",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(GuardMiddleware, settings)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)

    routes = _Routes(settings, inputs, scheduler, queue)
    app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))(routes.chat)
    app.post("/v1/completions", openapi_extra=_takes(CompletionRequest))(routes.complete)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{model:path}")(routes.get_model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    _add_body_schemas(app)
    return app


class _Routes:
    """The handlers, which all run in HTTP's event loop."""

    def __init__(
        self,
        settings: ServerSettings,
        inputs: InputProcessor,
        scheduler: Scheduler,
        queue: RequestQueue,
    ) -> None:
        self._settings = settings
        self._inputs = inputs
        self._queue = queue
        pool = scheduler.batch
        assert isinstance(pool, CachePool)
        self._metrics = {
            tenant: Metrics(scheduler, pool, queue, tenant) for tenant in settings.tenants
        }
        if len(settings.tenants) == 1:  # the process's time and memory are everyone's
            prometheus_client.ProcessCollector(registry=self._metrics[settings.tenants[0]].registry)
        self._watchers = set[asyncio.Task[None]]()  # the event loop does not keep tasks alive
        self._model_card = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sh_compile",
        }

    async def chat(self, connection: Request) -> Response:
        return await self._generate(connection, ChatRequest)

    async def complete(self, connection: Request) -> Response:
        return await self._generate(connection, CompletionRequest)

    async def list_models(self) -> Json:
        return {"object": "list", "data": [self._model_card]}

    async def get_model(self, model: str) -> Json:
        self._check_model(model)
        return self._model_card

    async def health(self) -> Json:
        return {"status": "ok"}

    async def metrics(self, connection: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics[connection.state.tenant].registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _generate(self, connection: Request, body_type: BodyType) -> Response:
        settings = self._settings
        tenant = connection.state.tenant
        metrics = self._metrics[tenant]
        body: Any = parse_body(await read_body(connection, settings), body_type, settings.max_body)
        if body.model is not None:
            self._check_model(body.model)
        if len(self._queue) >= settings.max_requests:
            metrics.queue_full.inc()
            raise ApiError(429, "the queue is full: try again later", code="rate_limit_exceeded")

        arrival = time.monotonic()
        request_id = self._queue.open(tenant)
        watcher = asyncio.create_task(self._close_when_done(connection, request_id))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        try:
            requests = await asyncio.to_thread(self._inputs.process, request_id, body, tenant)
        except ValueError as error:
            raise ApiError(400, str(error)) from None

        outputs = metrics.watch(requests, self._queue.generate(requests), arrival)
        builder: ResponseBuilder
        if body_type is ChatRequest:
            builder = ChatResponseBuilder(settings.model_name, requests, self._inputs.tokenizer)
        else:
            builder = CompletionResponseBuilder(
                settings.model_name, requests, self._inputs.tokenizer, body
            )
        if not body.stream:
            return await builder.full_response(outputs)
        events = builder.stream_events(outputs, include_usage=body.stream_options.include_usage)
        return StreamingResponse(events, headers=UNBUFFERED, media_type="text/event-stream")

    async def _close_when_done(self, connection: Request, request_id: int) -> None:
        await connection.receive()  # returns when the client has left, or has had its response
        self._queue.close(request_id)

    def _check_model(self, model: str) -> None:
        name = self._settings.model_name
        if model != name:
            message = f"this server has {name!r}, not {shortened(model)!r}"
            raise ApiError(404, message, param="model", code="model_not_found")


def _takes(body_type: BodyType) -> Json:
    """Describe a route's body for ``/openapi.json``. FastAPI cannot, since it does not parse it."""
    schema = {"$ref": SCHEMA_PATH.format(model=body_type.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _add_body_schemas(app: FastAPI) -> None:
    _, schemas = models_json_schema(
        [(ChatRequest, "validation"), (CompletionRequest, "validation")], ref_template=SCHEMA_PATH
    )
    components = app.openapi().setdefault("components", {})  # which FastAPI keeps
    components.setdefault("schemas", {}).update(schemas["$defs"])
