"""One server, in a process of its own beside the Ray actor that feeds it.

It is the server of `fulmen serve`, with its keys, limits and ranks, and shares no GIL with Ray.
"""

import asyncio
import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp
from ray import serve

from fulmen.server.settings import Launch

# It ends when its input does, as the actor may be killed without a word.
_SERVER = """
import os, pickle, sys, threading
sys.path[:] = sys.argv[1:]
from fulmen.server.lifecycle import serve
launch = pickle.load(sys.stdin.buffer)
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
sys.exit(serve(launch))
"""
_ANSWER_HEADERS = ("Content-Type", "Cache-Control", "Retry-After", "WWW-Authenticate", "Allow")


class Call(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Head(NamedTuple):
    status: int
    headers: dict[str, str]


class Replica:
    async def __init__(self, launch: Launch, folder: str) -> None:  # type: ignore[misc]
        """Ray waits for it, and so sends nothing until the model has loaded. The launch's paths
        are relative to `folder`, which a node that needs none of them may lack."""
        self._scratch = tempfile.mkdtemp()
        path = f"{self._scratch}/socket"
        launch = launch._replace(settings=dataclasses.replace(launch.settings, uds=path))
        command = [sys.executable, "-c", _SERVER, *map(os.path.abspath, sys.path)]
        start = folder if os.path.isdir(folder) else None
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=start)
        assert self._server.stdin is not None
        pickle.dump(launch, self._server.stdin)
        self._server.stdin.flush()
        self._client = aiohttp.ClientSession(
            "http://replica",
            connector=aiohttp.UnixConnector(path, force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        while not await self._is_ready():
            self.check_health()
            await asyncio.sleep(0.2)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if (status := self._server.poll()) is not None:
            raise RuntimeError(f"the server ended with status {status}; its log says why")

    async def answer(self, call: Call) -> AsyncIterator[Head | bytes]:
        """Yields nothing if the server has died, and so never got the request. Cancelling it closes
        the connection, which cancels the request."""
        try:
            response = await self._client.request(
                call.method, call.path, headers=call.headers, data=call.body or None
            )
        except aiohttp.ClientConnectorError:
            return
        async with response:
            given = response.headers
            yield Head(response.status, {x: given[x] for x in _ANSWER_HEADERS if x in given})
            async for chunk in response.content.iter_any():
                yield chunk

    async def metrics(self, headers: dict[str, str]) -> tuple[str, str]:
        """Its name, and what it reports."""
        async with self._client.get("/metrics", headers=headers) as response:
            return serve.get_replica_context().replica_id.unique_id, await response.text()

    async def __del__(self) -> None:
        await self._client.close()
        self._server.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _is_ready(self) -> bool:
        try:
            async with self._client.get("/health") as response:
                return response.ok
        except aiohttp.ClientError:
            return False
