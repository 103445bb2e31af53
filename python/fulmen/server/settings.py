"""The server's own options, and the limits that have no flag."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fulmen.llm import LoRARequest

MOST_NESTING = 64
MOST_BRACKETS = 2**19
"""Each may open a list or an object, which takes thirty times its text's memory."""
MOST_CHARACTERS_PER_TOKEN = 64
MOST_TOKENIZED = 2**20
"""For texts that need not fit the context, unless that is larger."""
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256
MOST_LISTED_TOKENS = 1024
"""In each of logit_bias, stop_token_ids and bad_words."""
MOST_MESSAGES = 2048
MOST_TOOLS = 1024  # A coding agent with a few MCP servers has hundreds.
LONGEST_GRAMMAR = 2**18
GRAMMAR_SECONDS = 2
GRAMMAR_PATIENCE = 0.01


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is the flag of that name, which `fulmen serve --help` describes."""

    served_model_name: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    api_key: tuple[str, ...] = ()
    enable_log_requests: bool = False
    enable_trainer_routes: bool = False
    scheduling_policy: str = "priority"
    lora_modules: tuple[LoRARequest, ...] = ()

    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    default_chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)

    max_body_bytes: int = 8 * 2**20
    max_n: int = 128
    max_answer_logprobs: int = 2**23
    max_num_queued_reqs: int = 2048
    max_num_queued_tokens: int = 2**24
    max_num_queued_bytes: int = 2**29
    client_timeout: float = 60
    step_timeout: float = 600
    shutdown_timeout: float = 30


class Launch(NamedTuple):
    """All that a command line says, with its config file and chat template already read."""

    settings: Settings
    model: str
    options: dict[str, Any]
    """For `LLM`."""
