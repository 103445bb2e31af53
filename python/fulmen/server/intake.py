"""From a request's body to what the engine takes, without holding up the event loop.

Work that may be slow goes to threads of its own kind, so that large bodies and slow grammars wait
only for each other.
"""

import asyncio
import dataclasses
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from fulmen.llm.dispatch import Prepared
from fulmen.llm.grammar import Grammar
from fulmen.llm.grammar_matchers import CompiledGrammar, TooComplexError
from fulmen.llm.lora import with_adapter
from fulmen.llm.prompt_limits import truncated
from fulmen.server.body import parse_object
from fulmen.server.errors import ApiError, blaming, overflow, unexpected
from fulmen.server.fields import Fields
from fulmen.server.keys import salt_of
from fulmen.server.order import Order
from fulmen.server.routes import Reader
from fulmen.server.served import Served

T = TypeVar("T")

# A small request is read on the event loop, which is quicker than going to a worker and back.
_SMALL_BODY = 4096
_LARGE_BODY = 2**18
_QUICK_GRAMMAR_SECONDS = 0.2
_MOST_IN_A_TURN = 32
# A stored item's id can stand for a large conversation, and a tool's grammar is rewritten.
_SLOW_TO_READ = re.compile(rb'"(?:resp|msg|rs|fc|ctc)_|"syntax"')
_REQUEST_ID = re.compile(r"[!-~]{1,256}")


class Accepted(NamedTuple):
    order: Order
    prepared: Prepared


def _read_order(
    read: Reader[Order], fields: Fields, served: Served, header_id: str | None
) -> Accepted:
    """Adds the fields that every route takes."""
    cache_salt, priority = fields.get("cache_salt", str), fields.get("priority", int) or 0
    keep, request_id = fields.get("truncate_prompt_tokens", int), fields.get("request_id", str)
    if request_id is not None and not _REQUEST_ID.fullmatch(request_id):
        raise unexpected("request_id", request_id, "1 to 256 visible ASCII characters")
    if priority and served.settings.scheduling_policy == "fcfs":
        raise unexpected("priority", priority, "0, as the server has --scheduling-policy fcfs")
    order = read(fields, served)

    salt, context = salt_of(fields.caller, cache_salt), served.llm.info.max_model_len
    params = dataclasses.replace(order.params, cache_salt=salt, priority=priority)
    with blaming("truncate_prompt_tokens"):
        prompts = [truncated(each, keep, context, params.max_tokens) for each in order.prompts]
    for i, prompt in enumerate(prompts):
        if len(prompt) > context - (params.max_tokens != 0):
            raise overflow(order.name_of_prompt(i), f"{len(prompt)} tokens", context)
    if request_id is None and _REQUEST_ID.fullmatch(header_id or ""):
        request_id = header_id
    if request_id and order.is_stored:  # Clients and proxies repeat theirs.
        request_id += f"-{order.id}"
    order = dataclasses.replace(order, prompts=prompts, params=params, id=request_id or order.id)
    with blaming(order.field_names["prompt"], order.field_names):
        prepared = served.llm.prepare(params, has_grammar=order.grammar is not None)
    if (count := order.prompt_logprob_count) > (most := served.settings.max_answer_logprobs):
        message = f"prompt_logprobs would put {count} log-probabilities in the answer; expected"
        raise ApiError(f"{message} at most {most}", "prompt_logprobs")
    return Accepted(order, with_adapter(prepared, served.adapters.get(order.model)))


class Intake:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._turn = asyncio.Semaphore(_MOST_IN_A_TURN)
        self._bodies = ThreadPoolExecutor(4, "fulmen-body")
        self._large_bodies = ThreadPoolExecutor(2, "fulmen-large-body")
        self._grammars = ThreadPoolExecutor(4, "fulmen-grammar")
        self._slow_grammars = ThreadPoolExecutor(2, "fulmen-slow-grammar")

    async def take_turn(self) -> None:
        """Spreads a burst of requests that come or go over many turns of the loop, between which
        other clients are served."""
        async with self._turn:
            await asyncio.sleep(0)

    async def read(self, body: bytes, caller: str, read: Reader[T]) -> T:
        def work() -> T:
            return read(Fields(parse_object(body), caller=caller), self._served)

        if len(body) <= _SMALL_BODY and not _SLOW_TO_READ.search(body):
            return work()
        return await _on(self._bodies if len(body) <= _LARGE_BODY else self._large_bodies, work)

    async def accept(
        self, body: bytes, caller: str, read: Reader[Order], header_id: str | None
    ) -> Accepted:
        await self.take_turn()
        order, prepared = await self.read(
            body, caller, lambda fields, served: _read_order(read, fields, served, header_id)
        )
        if order.grammar is not None:
            with blaming(order.grammar.name):
                grammar = await self._compile(order.grammar, order.params.cache_salt)
            prepared = prepared._replace(grammar=grammar)
        return Accepted(order, prepared)

    async def _compile(self, grammar: Grammar, salt: str | None) -> CompiledGrammar:
        matchers = self._served.llm.dispatcher.matchers
        try:
            return matchers.cached(grammar, salt) or await _on(
                self._grammars, lambda: matchers.compile(grammar, salt, _QUICK_GRAMMAR_SECONDS)
            )
        except TooComplexError:
            return await _on(self._slow_grammars, lambda: matchers.compile(grammar, salt))


async def _on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work)
