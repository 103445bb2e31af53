"""Reads a request's body, within the limits on time, size and nesting."""

import asyncio
import json
from collections.abc import AsyncIterable
from typing import Any

from aiohttp import web

from fulmen.server.admission import Take
from fulmen.server.errors import ApiError
from fulmen.server.settings import MOST_BRACKETS, MOST_NESTING, Settings


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise ApiError(f"the body is over the limit of {settings.max_body_bytes} bytes", status=413)


async def gather_body(
    chunks: AsyncIterable[bytes], settings: Settings, take: Take = lambda _kind, _count: None
) -> bytes:
    """Its bytes are counted as they come, since a length may be missing, or be compressed."""

    async def gather() -> bytes:
        body = bytearray()
        async for chunk in chunks:
            _check_size(len(body) + len(chunk), settings)
            take("bytes", len(chunk))
            body += chunk
        return bytes(body)

    try:
        return await asyncio.wait_for(gather(), settings.client_timeout)
    except asyncio.TimeoutError:
        message = f"the body didn't arrive within {settings.client_timeout:g} s"
        raise ApiError(message, status=408) from None


async def read_body(request: web.Request, settings: Settings, take: Take) -> bytes:
    _check_size(request.content_length or 0, settings)
    try:
        return await gather_body(request.content.iter_any(), settings, take)
    except web.RequestPayloadError:
        raise ApiError("the body doesn't follow its own length or encoding") from None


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
