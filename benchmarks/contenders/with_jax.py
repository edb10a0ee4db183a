"""JAX under jit. It sizes its thread pool from the affinity mask, which the benchmark sets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry

# Waiting for another thread would only add latency to a call that is timed on its own.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _index_loss(x: Any, labels: Any) -> Any:
    return (jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, labels[:, None], 1)[:, 0]).mean()


def _dense_loss(x: Any, target: Any) -> Any:
    return -(target * jax.nn.log_softmax(x, 1)).sum(1).mean()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x: [jax.nn.softmax(x, 1)],
    "log_softmax": lambda x: [jax.nn.log_softmax(x, 1)],
    "logsumexp": lambda x: [jax.nn.logsumexp(x, 1)],
    "softmax_backward": lambda g, y: [y * (g - (g * y).sum(1, keepdims=True))],
    "log_softmax_backward": lambda g, y: [g - jnp.exp(y) * g.sum(1, keepdims=True)],
    "cross_entropy_index": jax.value_and_grad(_index_loss),
    "cross_entropy_dense": jax.value_and_grad(_dense_loss),
}


def version() -> str:
    """Returns the library's version."""
    return str(jax.__version__)


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:
    """Returns the calls for one case."""
    function = jax.jit(FUNCTIONS[case.op])
    arrays = [jnp.asarray(array) for array in arguments]
    return Entry(lambda: function(*arrays)[-1].block_until_ready())
