"""Run `adapt` for a traced chain: in a host thread, whose requests a compiled loop serves."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_sb.adaptation.evaluator import DensityEvaluator, evaluate_batch, run_batch
from numpyro_sb.mcmc.density import TracedDensity
from numpyro_sb.mcmc.types import KernelParameters, SamplerConfig, Walkers
from numpyro_sb.numerics.callbacks import call_host
from numpyro_sb.numerics.packing import pack_tree


class _Request(IntEnum):
    EVALUATE = 0
    RUN = 1
    FINISH = 2


class _CancelledError(Exception):
    """The program that served a warm-up has ended."""


class _Session:
    """A function in a thread, which waits for the reply to each of its requests."""

    def __init__(self, function: Callable[[Callable[..., Any]], Any]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.payload: Any = None
        threading.Thread(
            target=self._run, args=(function,), name="numpyro_sb warm-up", daemon=True
        ).start()

    def _run(self, function: Callable[[Callable[..., Any]], Any]) -> None:
        try:
            self._requests.put((_Request.FINISH, function(self._request)))
        except Exception as error:
            self._requests.put(error)

    def _request(self, kind: _Request, *payload: Any) -> Any:
        self._requests.put((kind, payload))
        if (reply := self._replies.get()) is None:
            raise _CancelledError
        return reply

    def send_reply(self, reply: Any) -> None:
        """None cancels the function."""
        self._replies.put(reply)

    def wait_for_request(self) -> _Request:
        try:
            if isinstance(request := self._requests.get(), Exception):
                raise request
        except BaseException:
            self.send_reply(None)
            raise
        kind, self.payload = request
        return kind


class _SessionTable(dict[int, _Session]):
    """Lives as long as the compiled program, and then cancels what that left unfinished."""

    def __init__(self) -> None:
        super().__init__()
        self._handles = itertools.count()
        self._finalizers: dict[int, weakref.finalize] = {}

    def add(self, session: _Session) -> int:
        self[handle := next(self._handles)] = session
        self._finalizers[handle] = weakref.finalize(self, session.send_reply, None)
        return handle

    def remove(self, handle: int) -> _Session:
        self._finalizers.pop(handle).detach()
        return self.pop(handle)


def run_on_host[Result](
    function: Callable[..., Result],
    like: Result,
    density: TracedDensity,
    config: SamplerConfig,
    templates: tuple[Walkers, KernelParameters],
    seed: Array,
    *inputs: Any,
) -> Result:
    """`function(evaluator, *inputs)` under a trace. Its result has the shapes and types of `like`.

    The function must not call JAX, which can deadlock inside a callback.
    """
    sessions, zero = _SessionTable(), np.int32(0)
    points = np.zeros((config.dim, config.batch_size), jnp.result_type(float))
    batch = points, points[0, 0] if config.is_external else None
    resolution = float(np.finfo(points.dtype).eps)

    def get_request(handle: int) -> tuple[int, int, Any]:
        try:
            kind = sessions[handle].wait_for_request()
        except BaseException:
            sessions.remove(handle)
            raise
        return handle, kind, sessions[handle].payload if kind == _Request.EVALUATE else batch

    def start(seed: np.ndarray, *inputs: Any) -> tuple[int, int, Any]:
        def run(request: Callable[..., Any]) -> Result:
            requests = partial(request, _Request.EVALUATE), partial(request, _Request.RUN)
            return function(
                DensityEvaluator(config, *requests, np.random.default_rng(seed), resolution),
                *inputs,
            )

        return get_request(sessions.add(_Session(run)))

    def send_reply(handle: np.ndarray, reply: Any) -> tuple[int, int, Any]:
        sessions[int(handle)].send_reply(reply)
        return get_request(int(handle))

    def get_round(handle: np.ndarray) -> Any:
        seed, *others = sessions[int(handle)].payload
        return seed, pack_tree(jax.tree.map(np.asarray, tuple(others)), points.dtype)

    def serve(request: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        handle, kind, inputs = request

        def serve_evaluation() -> Any:
            return call_host(send_reply, request, handle, evaluate_batch(density, *inputs))

        def serve_round() -> Any:
            like = np.zeros(2, np.uint32), pack_tree((*templates, zero), points.dtype)
            seed, packed = call_host(get_round, like, handle)
            return call_host(
                send_reply, request, handle, run_batch(density, config, seed, *packed.unpack())
            )

        if config.is_external and not config.euler:  # Its rounds all run on the host.
            return serve_evaluation()
        return lax.cond(kind == _Request.EVALUATE, serve_evaluation, serve_round)

    request: Any = call_host(start, (zero, zero, batch), seed, *inputs)
    handle = lax.while_loop(lambda request: request[1] != _Request.FINISH, serve, request)[0]
    return call_host(lambda handle: sessions.remove(int(handle)).payload, like, handle)
