"""The server's own options, and the limits that have no flag."""

from dataclasses import dataclass

MOST_NESTING = 64
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256
MOST_LISTED_TOKENS = 1024
"""In logit_bias, and in stop_token_ids."""
MOST_MESSAGES = 2048
MOST_TOOLS = 128
LONGEST_GRAMMAR = 2**18
GRAMMAR_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is the flag of that name, which `fulmen serve --help` describes."""

    served_model_name: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = ()
    enable_log_requests: bool = False

    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"

    max_body_bytes: int = 8 * 2**20
    max_n: int = 128
    max_num_queued_reqs: int = 2048
    client_timeout: float = 60
    step_timeout: float = 600
    shutdown_timeout: float = 30
