"""API keys, and the salts that keep their holders' prompts apart."""

import hashlib
import hmac
import json
from collections.abc import Mapping, Sequence

from fulmen.server.errors import ApiError


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def caller_of(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """A digest of the request's key, or "" if the server has no keys."""
    if not keys:
        return ""
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        caller = _digest(given.strip())
        if any(hmac.compare_digest(caller, _digest(key)) for key in keys):
            return caller
    message = "the API key is missing or wrong; expected Authorization: Bearer KEY, or x-api-key"
    raise ApiError(message, status=401, code="invalid_api_key")


def salt_of(caller: str, cache_salt: str | None) -> str:
    """No `cache_salt` makes one key's salt into another's."""
    return _digest(json.dumps([caller, cache_salt or None]))
