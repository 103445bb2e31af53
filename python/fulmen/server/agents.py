"""What the requests to /v1/responses and /v1/messages have in common."""

from fulmen.server.errors import shown
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json
from fulmen.server.options import read_sampling
from fulmen.server.order import Delivery
from fulmen.server.served import log

# Chats have these, so they are not unknown, and leaving them out would change the answer.
_ONLY_IN_CHATS: Json = {
    **dict.fromkeys(("logprobs", "return_token_ids"), False),
    "prompt_logprobs": None,
    "include_reasoning": True,
}
_MOST_LOGGED = 256
_logged: set[str] = set()


def ignore_others(fields: Fields, kind: str = "") -> None:
    """These clients add fields with each release, and a refusal would lock them out. `kind` names
    the object, as its path may have an index."""
    for name in fields.others():
        text = shown(f"{kind}.{name}" if kind else fields.path(name))
        if text not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(text)
            log.warning("Ignoring the unknown field %s", text)


def read_options(fields: Fields) -> tuple[Json, Delivery]:
    """The arguments of SamplingParams, for one completion without log-probabilities."""
    fields.only_defaults(_ONLY_IN_CHATS)
    return read_sampling(fields, 1), Delivery(fields.flag("stream"))
