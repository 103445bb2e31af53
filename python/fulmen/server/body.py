"""Reads a request's body, within the limits on time, size and nesting."""

import asyncio
import json
from typing import Any

from aiohttp import web

from fulmen.server.admission import Take
from fulmen.server.errors import ApiError
from fulmen.server.settings import MOST_BRACKETS, MOST_NESTING, Settings


async def read_body(request: web.Request, settings: Settings, take: Take) -> bytes:
    """Its bytes are counted as they come, since a length may be missing, or be compressed."""
    limit = settings.max_body_bytes
    too_large = f"the body is over the limit of {limit} bytes"

    async def read() -> bytes:
        body = bytearray()
        async for chunk in request.content.iter_any():
            if len(body) + len(chunk) > limit:
                raise ApiError(too_large, status=413)
            take("bytes", len(chunk))
            body += chunk
        return bytes(body)

    if (request.content_length or 0) > limit:
        raise ApiError(too_large, status=413)
    try:
        return await asyncio.wait_for(read(), settings.client_timeout)
    except web.RequestPayloadError:
        raise ApiError("the body doesn't follow its own length or encoding") from None
    except asyncio.TimeoutError:
        message = f"the body didn't arrive within {settings.client_timeout:g} s"
        raise ApiError(message, status=408) from None


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_NESTING):
        if not level:
            break
        groups = (item.values() if type(item) is dict else item for item in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)


def parse_object(text: bytes | str, param: str | None = None) -> dict[str, Any]:
    """The body, or the JSON inside the string that is the field `param`."""
    name = param or "the body"
    too_deep = f"{name} is nested more than {MOST_NESTING} deep"
    if isinstance(text, bytes) and text.count(b"[") + text.count(b"{") > MOST_BRACKETS:
        raise ApiError(f"{name} has more than {MOST_BRACKETS} opening brackets", param)
    try:
        value = json.loads(text)
    except RecursionError:
        raise ApiError(too_deep, param) from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise ApiError(f"{name} is not a JSON object", param)
    if _is_too_deep(value):
        raise ApiError(too_deep, param)
    return value
