"""Text generation: the Python front of the C++ engine. Needs neither torch nor transformers."""

from fulmen.llm.dispatch import Stream
from fulmen.llm.lora import LoRARequest
from fulmen.llm.model import LLM, EngineInfo, EngineStats
from fulmen.llm.params import SamplingParams
from fulmen.llm.results import Completion, Delta, TokenLogprobs

__all__ = [
    "LLM",
    "Completion",
    "Delta",
    "EngineInfo",
    "EngineStats",
    "LoRARequest",
    "SamplingParams",
    "Stream",
    "TokenLogprobs",
]
