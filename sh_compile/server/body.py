"""Reads and validates a request's JSON, in time and memory that its size in bytes bounds.

Two bytes of JSON can become a Python object of a hundred, and then a validation error of a
thousand. So a body is scanned before it is parsed. The scan counts its elements, and takes out the
one thing of which there may be millions: the token ids in long lists, which go into arrays.
"""

import re
import secrets
from typing import TypeVar

import numpy as np
import pydantic
import pydantic_core
from fastapi import Request
from starlette.requests import ClientDisconnect

from .errors import ApiError, shortened
from .guards import ServerSettings
from .protocol import BaseRequest, CompletionRequest, IdArrays

Body = TypeVar("Body", bound=BaseRequest)

NOT_AN_OBJECT = "the body must be a JSON object, sent as application/json"
FEWEST_ELEMENTS = 2**17  # that are allowed; a message has 7, and an entry of logit_bias 2
BYTES_PER_ELEMENT = 32  # a larger --max-body allows more
ELEMENTS_PER_ARRAY = 16  # what a long list of ids counts for
LONGEST_KEY = 1024  # bytes

# The quantifiers are possessive (`*+`), so the patterns do not backtrack.
SPACE = rb"[ \t\r\n]*+"
ID = SPACE + rb"(?:0|[1-9][0-9]{0,8}+)" + SPACE  # up to nine digits, which fit into int32
# `[1, 2, ...]` with 17 ids or more, which leaves `_take_out_ids` room for its number.
LONG_LIST_OF_IDS = rb"\[" + ID + rb"(?:," + ID + rb"){16,}+\]"
STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'  # with its escapes; the closing quote may be missing
# What the scan counts: a long list of ids, a string, an opening bracket or brace, or a comma.
ELEMENT = re.compile(rb"(?P<ids>%s)|%s|[\[{,]" % (LONG_LIST_OF_IDS, STRING), re.DOTALL)
COLON = re.compile(SPACE + b":")  # after a string, it makes the string a key


async def read_body(request: Request, settings: ServerSettings) -> bytearray:
    """Receive a body, which need not have declared its size."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not re.fullmatch(r"application/(.+\+)?json", media_type):
        raise ApiError(400, NOT_AN_OBJECT)  # a web page can send other types to any address
    body = bytearray()
    try:
        async for chunk in request.stream():
            settings.check_body_size(len(body) + len(chunk))
            body += chunk
    except ClientDisconnect:
        raise ApiError(400, "the connection was closed before the body was complete") from None
    return body


def parse_body(body: bytearray, kind: type[Body], max_body: int) -> Body:
    """Return a validated request, or raise an ``ApiError``. The bytes are used up."""
    most_elements = max(FEWEST_ELEMENTS, max_body // BYTES_PER_ELEMENT)
    spans = _scan(body, most_elements, has_ids=issubclass(kind, CompletionRequest))
    arrays = _take_out_ids(body, spans)
    try:
        fields = pydantic_core.from_json(body, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
    body.clear()
    if not isinstance(fields, dict):
        raise ApiError(400, NOT_AN_OBJECT)
    try:
        return kind.model_validate(fields, context=arrays)
    except pydantic.ValidationError as error:
        raise _describe(error) from None


def _scan(body: bytearray, most_elements: int, *, has_ids: bool) -> list[tuple[int, int]]:
    """Refuse a body that would be costly to parse. Return where its long lists of ids are."""
    spans = []
    count = 0
    for element in ELEMENT.finditer(body):
        start, stop = element.span()
        count += 1
        if element.lastgroup == "ids" and not has_ids:  # a list of numbers, as in a schema
            count += body.count(b",", start, stop)
        elif element.lastgroup == "ids":
            spans.append((start, stop))
            count += ELEMENTS_PER_ARRAY
        elif stop - start > LONGEST_KEY and COLON.match(body, stop):  # its error would copy it
            raise ApiError(400, f"the key at byte {start} is longer than {LONGEST_KEY} bytes")
        if count > most_elements:
            raise ApiError(
                400,
                f"the body has more than {most_elements} strings, lists, objects and commas. Only "
                "a list that holds nothing but token ids may be longer.",
            )
    return spans


def _take_out_ids(body: bytearray, spans: list[tuple[int, int]]) -> IdArrays:
    """Replace each long list of ids by ``[a random number]``. Return the lists by their numbers."""
    arrays = {}
    for start, stop in spans:
        number = 2**62 + secrets.randbits(62)
        arrays[number] = np.fromstring(bytes(body[start + 1 : stop - 1]), np.int32, sep=",")
        body[start:stop] = (b"[%d]" % number).ljust(stop - start)  # errors keep their columns
    return arrays


def _describe(error: pydantic.ValidationError) -> ApiError:
    """Name the field that is at fault. For a union, use the error with the deepest location."""
    faults = error.errors(include_url=False, include_context=False, include_input=False)
    fault = max(faults, key=lambda each: len(each["loc"]))
    if not fault["loc"]:  # it is in two fields together, which the message names
        return ApiError(400, fault["msg"])
    field, *path = fault["loc"]
    param = str(field)
    for step in path:
        if isinstance(step, int):
            param += f"[{step}]"
        elif "[" not in step and step not in ("str", "constrained-str"):  # which name a form
            param += f".{step}"
    param = shortened(param)
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param=param, code="unsupported_parameter")
    return ApiError(400, f"{param}: {fault['msg']}", param=param)
