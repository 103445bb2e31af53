"""/tokenize and /detokenize, with vLLM's fields."""

from fulmen.server.chat_completions.request import read_dialogue
from fulmen.server.errors import ApiError, blaming
from fulmen.server.fields import Fields, token_ids
from fulmen.server.served import Served
from fulmen.server.settings import MOST_TOKENIZED


def tokenize(fields: Fields, served: Served) -> dict[str, object]:
    """A conversation gets the very tokens that a chat request would."""
    served.read_name(fields)
    with_texts = fields.flag("return_token_strs")
    if fields.raw("messages") is None:
        text, special = fields.need("prompt", str), fields.flag("add_special_tokens", default=True)
        fields.refuse_others()
        with blaming("prompt"):
            served.check_text(text, "prompt", fields, must_fit=False)
            tokens = served.tokenizer.encode(text, add_special_tokens=special)
    else:
        dialogue = read_dialogue(fields)
        fields.only_defaults({"add_special_tokens": False, "prompt": None})
        fields.refuse_others()
        _, tokens = dialogue.encode(fields, served, must_fit=False)
    return {
        "count": len(tokens),
        "max_model_len": served.llm.info.max_model_len,
        "tokens": tokens,
        "token_strs": [served.spelling.text_of(token) for token in tokens] if with_texts else None,
    }


def detokenize(fields: Fields, served: Served) -> dict[str, object]:
    served.read_name(fields)
    most = max(MOST_TOKENIZED, served.llm.info.max_model_len)
    tokens = token_ids(fields.at_most("tokens", fields.need("tokens", list), most), "tokens")
    fields.refuse_others()
    size = served.llm.info.vocab_size
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < size:
            raise ApiError(f"tokens has the token {token}; expected 0 to {size - 1}", "tokens")
    with blaming("tokens"):
        served.tokenizer.require("requests to /detokenize")
    return {"prompt": served.tokenizer.decode_long(tokens)}
