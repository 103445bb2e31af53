"""vLLM's offline interface, with its arguments, defaults and results."""

from fulmen.compat.vllm.engine.arg_utils import EngineArgs
from fulmen.compat.vllm.inputs import TextPrompt, TokensPrompt
from fulmen.compat.vllm.llm import LLM
from fulmen.compat.vllm.lora.request import LoRARequest
from fulmen.compat.vllm.outputs import CompletionOutput, RequestOutput
from fulmen.compat.vllm.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]
