"""Reasoning between think tags: Qwen, DeepSeek, GLM, MiniMax, OLMo, SmolLM."""

from fulmen.chat.formats.base import ReasoningFormat

REASONING = ReasoningFormat(
    parsers=(
        *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "olmo3"),
        *("minimax_m2", "minimax_m2_append_think", "granite_thinking_parser"),
    ),
    sign="</?think>",
    opening="<think>",
    closing="</think>",
)
