"""Sends `fulmen bench serve`'s requests. It notes when each event came, and parses only the last
ones, so that one process can keep up with a GPU."""

import asyncio
import random
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from fulmen.bench.engine.routes import ROUTES, Body, Route

_USUAL_VOCABULARY = 30_000  # For servers that don't say. Few models have fewer tokens.
_SILENCE_SECONDS = 600
_POLL_SECONDS = 0.25
_STARTING = (404, 502, 503)  # From Ray before it has the route, a proxy, and the server itself.
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, ValueError, LookupError, TypeError)


class Load(NamedTuple):
    route: str
    num_prompts: int
    input_len: int
    output_len: int
    request_rate: float
    max_concurrency: int | None
    seed: int | None


@dataclass
class Outcome:
    sent: float
    times: list[float] = field(default_factory=list)
    """When each event with a token came."""
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"status {response.status}: {(await response.text())[:400]}")


async def _read_events(response: aiohttp.ClientResponse, route: Route, outcome: Outcome) -> None:
    rest, last = b"", [b"", b""]
    async for data in response.content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        outcome.times += [time.perf_counter()] * sum(map(route.brings_token, events))
        last = (last + events)[-2:]
    outcome.input_tokens, outcome.output_tokens = route.usage(last)


async def _complete(session: aiohttp.ClientSession, url: str, load: Load, body: Body) -> Outcome:
    outcome, route = Outcome(time.perf_counter()), ROUTES[load.route]
    try:
        async with session.post(url + route.path, json=body) as response:
            await _check_status(response)
            await _read_events(response, route, outcome)
        if outcome.output_tokens != load.output_len or not outcome.times:
            raise ValueError(f"{outcome.output_tokens} tokens came, of {load.output_len}")
    except _FAILURES as error:
        outcome.error = str(error) or type(error).__name__
    return outcome


async def _models(session: aiohttp.ClientSession, url: str, patience: float) -> dict[str, Any]:
    """By name. Waits for a server that is still starting."""
    deadline, has_waited = time.monotonic() + patience, False
    while True:
        status = None
        try:
            async with session.get(f"{url}/v1/models") as response:
                status = response.status
                await _check_status(response)
                return {card["id"]: card for card in (await response.json())["data"]}
        except _FAILURES as error:
            is_starting = status in _STARTING or isinstance(error, aiohttp.ClientConnectionError)
            if not is_starting or time.monotonic() >= deadline:
                raise RuntimeError(f"{url} didn't list its models: {error}") from None
            if not has_waited:
                print(f"Waiting up to {patience:g} s for {url}: {error}", file=sys.stderr)
        has_waited = True
        await asyncio.sleep(_POLL_SECONDS)


def _card_of(name: str | None, cards: dict[str, Any]) -> dict[str, Any]:
    if (name := name or next(iter(cards), "")) not in cards:
        raise ValueError(f"--model is {name!r}; the server has {', '.join(cards)}")
    return dict(cards[name])


async def send(
    url: str, api_key: str | None, model: str | None, load: Load, patience: float
) -> tuple[list[Outcome], float]:
    """Each request's outcome, and the seconds from the first one's start to the last one's end."""
    rng = random.Random(load.seed if load.seed is None else f"{load.seed} {load.route}")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
    ) as session:
        card = _card_of(model, await _models(session, url, patience))
        route, vocabulary = ROUTES[load.route], card.get("vocab_size", _USUAL_VOCABULARY)
        options = {"model": card["id"], "temperature": 0, "ignore_eos": True, "stream": True}

        def new_body(length: int) -> Body:
            return options | route.fields(route.prompt(rng, length, vocabulary), load.output_len)

        trial = await _complete(session, url, load, new_body(load.input_len))
        if trial.error:
            raise RuntimeError(f"a trial request failed: {trial.error}")
        # The chat template's tokens count as part of the prompt.
        length = max(1, load.input_len - (trial.input_tokens - load.input_len))
        bodies = [new_body(length) for _ in range(load.num_prompts)]

        slots = asyncio.Semaphore(load.max_concurrency or load.num_prompts)

        async def in_turn(body: Body) -> Outcome:
            async with slots:
                return await _complete(session, url, load, body)

        tasks = []
        start = due = time.perf_counter()
        for body in bodies:
            await asyncio.sleep(max(due - time.perf_counter(), 0))
            tasks.append(asyncio.create_task(in_turn(body)))
            due += rng.expovariate(load.request_rate)
        return await asyncio.gather(*tasks), time.perf_counter() - start
