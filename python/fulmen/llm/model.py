"""`fulmen.LLM`."""

import contextlib
import functools
import importlib.util
import numbers
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fulmen import _core
from fulmen.llm.dispatch import Dispatcher, Listener, Prepared, Request, Stream
from fulmen.llm.engine_options import engine_options, thinking_of
from fulmen.llm.grammar import grammar_of
from fulmen.llm.grammar_matchers import GrammarMatchers
from fulmen.llm.hub import Source
from fulmen.llm.launchers import launched_place
from fulmen.llm.lora import Adapters, LoRARequest, with_adapter
from fulmen.llm.model_options import (
    CACHE_DTYPES,
    DTYPES,
    FORMATS,
    LOAD_FORMATS,
    QUANTIZATIONS,
    choice,
    device_options,
    generation_options,
    json_of,
    rank_count,
)
from fulmen.llm.params import SamplingParams, unsigned_seed
from fulmen.llm.prompt_limits import has_more_tokens, truncated
from fulmen.llm.results import Completion, Delta
from fulmen.llm.speculative import speculative_options
from fulmen.llm.tokenizer import Tokenizer
from fulmen.llm.vllm_options import STORED_QUANTIZATIONS
from fulmen.llm.weights import memory_parts, update_weights

if TYPE_CHECKING:
    from fulmen.chat.chat_format import ChatFormat
    from fulmen.chat.template import ChatTemplate
    from fulmen.llm.parallel import Leader
    from fulmen.llm.weights import Weights

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class EngineInfo(NamedTuple):
    """The settings in effect. Bytes are one rank's."""

    model_type: str
    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    pages: int
    page_bytes: int
    weight_bytes: int
    eos_token_ids: list[int]
    quantization: str | None


class EngineStats(NamedTuple):
    """The first three are the present state, and the rest are totals."""

    running: int
    waiting: int
    pages_in_use: int
    steps: int
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    draft_tokens: int
    accepted_tokens: int


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"params is a {type(params).__name__}; expected a SamplingParams")
    return params or SamplingParams()


def _parallel() -> Any:
    if importlib.util.find_spec("torch") is None:
        message = "tensor parallelism takes Gloo and NCCL from PyTorch: pip install torch"
        raise ModuleNotFoundError(message, name="torch")
    return importlib.import_module("fulmen.llm.parallel")


def _show_progress(done: int, total: int) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        line = f"Loading weights: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
        print(f"\r\x1b[K{line if done < total else ''}", end="", file=sys.stderr, flush=True)


def _ignore(_delta: Delta) -> None:
    pass


class LLM:
    """A language model, from a folder or a hub name. Threads and streams may share it, and their
    requests are batched together. docs/engine.md describes the options."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        fp8_activations: bool | None = None,
        tensor_parallel_size: int = 1,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        load_format: str = "auto",
        hf_overrides: Mapping[str, object] | None = None,
        generation_config: str | os.PathLike[str] = "auto",
        override_generation_config: Mapping[str, object] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        skip_tokenizer_init: bool = False,
        chat_template: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int | None = None,
        block_size: int = 16,
        kv_cache_dtype: str = "auto",
        kv_cache_memory_bytes: int | None = None,
        num_gpu_blocks_override: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool = True,
        async_scheduling: bool | None = None,
        enforce_eager: bool = False,
        speculative_config: Mapping[str, object] | None = None,
        reproducible: bool = False,
        seed: int | None = None,
        max_logprobs: int = 20,
        logprobs_mode: str = "raw_logprobs",
        enable_lora: bool = False,
        max_loras: int = 1,
        max_lora_rank: int = 16,
        max_cpu_loras: int | None = None,
        threads: int = 0,
    ) -> None:
        dummy_weights = choice("load_format", load_format, LOAD_FORMATS) == "dummy"
        options = device_options(device) | {
            "dtype": choice("dtype", dtype, DTYPES),
            "kv_cache_dtype": choice("kv_cache_dtype", kv_cache_dtype, CACHE_DTYPES),
            "dummy_weights": dummy_weights,
            "quantization": choice("quantization", quantization, QUANTIZATIONS),
            "max_model_len": max_model_len,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": max_num_batched_tokens,
            "block_size": block_size,
            "kv_cache_memory_bytes": kv_cache_memory_bytes,
            "num_gpu_blocks_override": num_gpu_blocks_override,
            "gpu_memory_utilization": gpu_memory_utilization,
            "enable_prefix_caching": enable_prefix_caching,
            "async_scheduling": async_scheduling,
            "enforce_eager": enforce_eager,
            "speculative_config": speculative_options(
                speculative_config, download_dir, with_weights=not dummy_weights
            ),
            "reproducible": reproducible,
            "fp8_activations": fp8_activations,
            "seed": unsigned_seed(seed),
            "max_logprobs": max_logprobs,
            "logprobs_mode": logprobs_mode,
            "enable_lora": enable_lora,
            "max_loras": max_loras,
            "max_lora_rank": max_lora_rank,
            "threads": threads,
            "hf_overrides": json_of("hf_overrides", hf_overrides),
            **generation_options(generation_config, override_generation_config),
        }
        self.adapters = Adapters(max_cpu_loras, max_loras, download_dir)
        place = launched_place(rank_count(tensor_parallel_size))
        source = Source(model, revision, download_dir)
        overrides = str(options["hf_overrides"] or "")
        find = functools.partial(source.folder, with_weights=not dummy_weights, overrides=overrides)
        if place is not None and place.rank > 0:
            _parallel().follow(place, find, options)
        self._leader: Leader | None = None
        with contextlib.ExitStack() as on_failure:
            if tensor_parallel_size > 1:
                self._leader = leader = _parallel().Leader(tensor_parallel_size, place)
                on_failure.callback(leader.close)
            self.text_folder = folder = find()
            if quantization in STORED_QUANTIZATIONS and not _core.check_family(
                os.fsencode(folder), overrides
            ):
                raise ValueError(
                    f"quantization is {quantization!r}; expected one of None, "
                    f"{', '.join(FORMATS)}, as the checkpoint is not quantised"
                )
            if tokenizer is not None:
                self.text_folder = Source(tokenizer, None, download_dir).folder(with_weights=False)
            self._chat_source = chat_template
            self.tokenizer = Tokenizer(None if skip_tokenizer_init else self.text_folder)
            options["eos_token_ids"] = self.tokenizer.eos_token_ids
            if self._leader is None:
                engine = _core.open_engine(os.fsencode(folder), options, _show_progress, None)
            else:
                engine = self._leader.open_engine(folder, options, _show_progress)
            on_failure.pop_all()
        self.folder: Path = folder
        """Where the checkpoint's files lie."""
        self.info: EngineInfo = EngineInfo(*engine.info())
        """The device, dtype, context and cache in effect."""
        self.block_size = block_size
        matchers = GrammarMatchers(self.tokenizer, self.info.vocab_size, self.info.eos_token_ids)
        self.dispatcher = Dispatcher(engine, self.tokenizer, matchers)
        if self._leader is not None:  # A stream may outlive this object.
            weakref.finalize(self.dispatcher, self._leader.close)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[Completion]:
        """n completions for each prompt, in order. A prompt is a string or a list of token ids.
        `params` and `lora_request` are each for all of them, or a list with one for each. If one
        is refused, none runs."""
        if not isinstance(prompts, Sequence) and not hasattr(prompts, "__array__"):
            raise TypeError(f"prompts is a {type(prompts).__name__}; expected a string or a list")
        batch: Sequence[Any] = prompts
        if isinstance(batch, str | bytes) or (len(batch) and isinstance(batch[0], numbers.Number)):
            batch = [prompts]
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise ValueError(f"params has {len(each)} entries; expected one for each prompt")
        adapters = self.adapters.for_each(lora_request, len(batch), self.dispatcher)

        requests: list[Request] = []
        prepared: dict[int, Prepared] = {}
        try:
            for prompt, options, adapter in zip(batch, each, adapters, strict=True):
                try:
                    if id(options) not in prepared:
                        prepared[id(options)] = self.prepare(options)
                    own = with_adapter(prepared[id(options)], adapter)
                    requests.append(self._submit(prompt, own, _ignore))
                except (TypeError, ValueError) as error:
                    place = f"prompts[{len(requests)}]: " if len(batch) > 1 else ""
                    raise type(error)(f"{place}{error}") from None
            for request in requests:
                self.dispatcher.wait(request)
        finally:
            for request in requests:
                self.dispatcher.cancel(request)
        return [request.output(i).completion for request in requests for i in range(request.n)]

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Queues a request, and yields a delta for each token. Closing it cancels the request."""
        prepared = with_adapter(
            self.prepare(params), self.adapters.get(lora_request, self.dispatcher)
        )
        return Stream(self.dispatcher, self._submit(prompt, prepared, None))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """As `generate`, for a conversation or a list of them. Each completion's text is the
        reply's content, apart from its `reasoning` and `tool_calls`. `options` are `tool_choice`
        and `chat_prompt`'s."""
        is_batch = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        batch: Sequence[Any] = messages if is_batch else [messages]
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise ValueError(f"params has {len(each)} entries; expected one for each conversation")
        requests = [self._chat_request(*pair, options) for pair in zip(batch, each, strict=True)]
        return self.generate(
            [prompt for prompt, _ in requests],
            [given for _, given in requests],
            lora_request=lora_request,
        )

    def stream_chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> Stream:
        """As `stream`, for `chat`. Each delta's `pieces` has the reasoning and the calls too."""
        return self.stream(
            *self._chat_request(messages, params, options), lora_request=lora_request
        )

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A conversation's token ids. The template alone decides which special tokens they have."""
        prompt = self.chat_format.render(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self.chat_format.encode(prompt)

    def prepare(self, params: SamplingParams | None, *, has_grammar: bool = False) -> Prepared:
        """Internal: does the slow work on options, once for any number of prompts. With
        `has_grammar`, the caller compiles one for the result."""
        params, grammar = _checked(params), None
        self.dispatcher.require_open()
        if params.structured_outputs is not None:
            source = grammar_of(params.structured_outputs)
            grammar, has_grammar = self.dispatcher.matchers.compile(source, params.cache_salt), True
        size = self.info.vocab_size
        options = engine_options(params, self.tokenizer, size, has_grammar=has_grammar)
        if params.thinking_token_budget is not None:
            options["thinking"] = thinking_of(params, self.chat_format.reasoning, self.tokenizer)
        return Prepared(params, options, grammar)

    def stats(self) -> EngineStats:
        """The queues' lengths, the pages in use, and totals since the start."""
        return EngineStats(*self.dispatcher.engine.stats())

    def reset_prefix_cache(self) -> None:
        """Later requests find nothing that was computed before."""
        self.dispatcher.engine.reset_prefix_cache()

    def update_weights(self, weights: "Weights") -> None:
        """Replaces some or all weights, and resets the prefix cache. No request may be open.

        Args:
            weights: (checkpoint name, tensor) pairs in any order, a dict of them, or a checkpoint's
                folder, whose config.json must describe the same model. A fault in a list, a dict or
                a folder leaves the old weights. An iterator is written as it yields: after a fault,
                requests are refused until it is sent again.
        """
        update_weights(self.dispatcher.engine, self.info.device, weights)

    def sleep(self, level: int = 1) -> None:
        """Frees the memory of the weights and the cache until `wake_up`. No request may be open.

        Args:
            level: 1 keeps the weights on the host. 2 discards them, and `update_weights` must then
                bring them all.
        """
        if type(level) is not int or level not in (1, 2):
            raise ValueError(f"level is {level!r}; expected 1 or 2")
        self.dispatcher.engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory that `sleep` freed.

        Args:
            tags: "weights", "kv_cache", or by default both.
        """
        self.dispatcher.engine.wake_up(*memory_parts(tags))

    def is_sleeping(self) -> bool:
        """Whether the weights or the cache are still to be woken."""
        return self.dispatcher.engine.is_sleeping()

    def close(self) -> None:
        """Frees the weights and the cache. Requests that are still open fail."""
        self.dispatcher.close()
        self.adapters.clear()
        if self._leader is not None:
            self._leader.close()

    @property
    def failure(self) -> str | None:
        """Internal: why the model can't go on, once one of its ranks is lost."""
        return None if self._leader is None else self._leader.failure

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        """Internal: compiled at its first use."""
        from fulmen.chat.template import ChatTemplate

        return ChatTemplate(self.text_folder, self._chat_source, self.tokenizer.named_tokens)

    @functools.cached_property
    def chat_format(self) -> "ChatFormat":
        """Internal: how conversations are written, and replies read."""
        from fulmen.chat.chat_format import ChatFormat

        return ChatFormat(self.chat_template, self.tokenizer)

    def _chat_request(
        self, messages: Conversation, params: SamplingParams | None, options: dict[str, Any]
    ) -> tuple[list[int], SamplingParams]:
        special_token = self.dispatcher.matchers.special_token
        return self.chat_format.request(messages, _checked(params), special_token, **options)

    def _submit(self, prompt: Prompt, prepared: Prepared, listener: Listener | None) -> Request:
        context, keep = self.info.max_model_len, prepared.params.truncate_prompt_tokens
        if isinstance(prompt, str):
            if keep is None and has_more_tokens(prompt, context, self.tokenizer):
                message = f"prompt has over {context} tokens; the model's context is {context}"
                raise ValueError(message)
            prompt = self.tokenizer.encode(prompt)
        ids = truncated(prompt, keep, context, prepared.params.max_tokens)
        return self.dispatcher.submit(ids, prepared, listener=listener)
