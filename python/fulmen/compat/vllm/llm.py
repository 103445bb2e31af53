"""vLLM's `LLM`, over Fulmen's."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fulmen
from fulmen.compat.vllm.engine.arg_utils import EngineArgs
from fulmen.compat.vllm.inputs import PromptType
from fulmen.compat.vllm.llm_engine import LLMEngine
from fulmen.compat.vllm.lora.request import LoRARequest
from fulmen.compat.vllm.outputs import CompletionOutput, Logprob, RequestOutput
from fulmen.compat.vllm.sampling_params import SamplingParams
from fulmen.llm import Completion, TokenLogprobs
from fulmen.llm.files import read_settings
from fulmen.llm.vllm_options import translate

_MODEL_DEFAULTS = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_MODEL_DEFAULTS |= {"repetition_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
# Offline, nothing has a name, priorities always count, and the template shows how a model reasons.
_FOR_SERVERS = ("served_model_name", "scheduling_policy", "reasoning_parser")


def _for_each(given: Any, count: int, name: str) -> Sequence[Any]:
    each = given if isinstance(given, Sequence) else [given] * count
    if len(each) != count:
        raise ValueError(f"{name} has {len(each)} entries; expected one for each prompt")
    return each


def _as_dict(prompt: Any) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key in prompt.keys() - _PROMPT_KEYS:
        if prompt[key] is not None:
            raise ValueError(f"a prompt's {key} is not supported; expected text or token ids")
    return prompt


class LLM:
    """It takes the options of `fulmen.LLM`, which is its `engine`, and those of vLLM's that change
    no answer."""

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = 0, **given: Any
    ) -> None:
        if given.pop("data_parallel_size", None) not in (None, 1):
            raise ValueError("data_parallel_size is not supported offline; expected 1")
        self._options = translate(given | dict.fromkeys(_FOR_SERVERS) | {"seed": seed})[0]
        self.engine = fulmen.LLM(model, **self._options)
        self.llm_engine = LLMEngine(self.engine)
        self._request_ids = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: object = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        given: Any = prompts
        is_one = isinstance(given, str | Mapping) or (len(given) and isinstance(given[0], int))
        batch = list(map(_as_dict, [given] if is_one else given))
        sampling_params = sampling_params or self.get_default_sampling_params()
        each = _for_each(sampling_params, len(batch), "sampling_params")
        ranks = _for_each(priority or 0, len(batch), "priority")
        loras = _for_each(lora_request, len(batch), "lora_request")
        adapters = [x.for_fulmen() if isinstance(x, LoRARequest) else x for x in loras]
        size = self.engine.info.vocab_size
        params = [
            options.for_fulmen(size, priority=rank, cache_salt=prompt.get("cache_salt"))
            for prompt, options, rank in zip(batch, each, ranks, strict=True)
        ]
        inputs: Any = [prompt.get("prompt_token_ids", prompt.get("prompt")) for prompt in batch]
        completions = iter(self.engine.generate(inputs, params, lora_request=adapters))
        return [
            self._output(
                prompt.get("prompt"), options, [*itertools.islice(completions, options.n)], lora
            )
            for prompt, options, lora in zip(batch, each, loras, strict=True)
        ]

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: object = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        **options: Any,
    ) -> list[RequestOutput]:
        """As in vLLM, the text is the whole reply, with its reasoning and its calls."""
        from fulmen.chat.chat_format import ChatFormat
        from fulmen.chat.template import ChatTemplate

        chat_format, tokenizer = self.engine.chat_format, self.engine.tokenizer
        if chat_template is not None:
            template = ChatTemplate(self.engine.text_folder, chat_template, tokenizer.named_tokens)
            chat_format = ChatFormat(template, tokenizer)
        batch = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        rendered = [chat_format.render(each, **options) for each in batch]
        prompts: Any = [
            {"prompt": each.text, "prompt_token_ids": chat_format.encode(each)} for each in rendered
        ]
        return self.generate(prompts, sampling_params, lora_request=lora_request)

    def get_default_sampling_params(self) -> SamplingParams:
        """Only these follow generation_config.json."""
        source = self._options.get("generation_config", "auto")
        folder = self.engine.folder if source == "auto" else Path(source)
        settings = {} if source == "vllm" else read_settings(folder / "generation_config.json")
        settings |= self._options.get("override_generation_config", {})
        given = {name: settings.get(key) for key, name in _MODEL_DEFAULTS.items()}
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer, which needs that package."""
        return self._tokenizer

    def reset_prefix_cache(self) -> bool:
        self.engine.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1) -> None:
        self.engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self.engine.wake_up(tags)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Of a worker's methods, there is only `reload_weights`."""
        if method != "reload_weights":
            raise ValueError(f'method is {method!r}; expected "reload_weights"')
        self.llm_engine.reload_weights(*args, **kwargs or {})
        return [None]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.engine.text_folder)

    def _logprobs(self, entry: TokenLogprobs, params: SamplingParams) -> dict[int, Logprob]:
        """The chosen token comes first."""
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        decode = functools.partial(self.engine.tokenizer.decode, skip_special_tokens=False)
        return {
            token: Logprob(
                logprob, ranks.get(token), decode([token]) if params.detokenize else None
            )
            for token, logprob in ({entry.token_id: entry.logprob} | entry.top).items()
        }

    def _completion(self, made: Completion, params: SamplingParams) -> CompletionOutput:
        entries, reason = made.logprobs, made.stop_reason
        if reason in self.engine.info.eos_token_ids and not params.ignore_eos:
            reason = None
        return CompletionOutput(
            index=made.index,
            text=made.text if params.detokenize else "",
            token_ids=made.token_ids,
            cumulative_logprob=None if entries is None else sum(each.logprob for each in entries),
            logprobs=None if entries is None else [self._logprobs(x, params) for x in entries],
            finish_reason=made.finish_reason,
            stop_reason=reason,
        )

    def _output(
        self,
        prompt: str | None,
        params: SamplingParams,
        made: list[Completion],
        lora: LoRARequest | None,
    ) -> RequestOutput:
        entries = made[0].prompt_logprobs
        scores = None if entries is None else [x and self._logprobs(x, params) for x in entries]
        return RequestOutput(
            request_id=str(next(self._request_ids)),
            prompt=prompt,
            prompt_token_ids=made[0].prompt_token_ids,
            prompt_logprobs=scores,
            outputs=[self._completion(each, params) for each in made],
            num_cached_tokens=made[0].cached_tokens,
            lora_request=lora,
        )
