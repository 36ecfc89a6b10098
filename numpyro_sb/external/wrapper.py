"""Make a Python function callable from JAX."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_sb.external.calls import Signature
from numpyro_sb.external.host_function import HostFunction, Purpose
from numpyro_sb.external.primitive import external_callback


def _bind_call(function: HostFunction, signature: Signature, inputs: Array) -> Array:
    return external_callback.bind(
        inputs, function=function, signature=signature, purpose=Purpose.DIRECT
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _call_with_gradient(function: HostFunction, signature: Signature, inputs: Array) -> Array:
    return _bind_call(function, signature, inputs)[0]


@_call_with_gradient.defjvp
def _differentiate_call(
    function: HostFunction, signature: Signature, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    outputs = _bind_call(function, signature, *primals)
    return outputs[0], jnp.sum(outputs[1:] * tangents[0])


class ExternalFunction:
    """What `wrap_external` returns. Call it with arrays, or pytrees of them, for one number."""

    def __init__(self, function: HostFunction) -> None:
        self._function = function

    @property
    def call_count(self) -> int:
        """The number of points at which the function has been called through this wrapper."""
        return self._function.call_count

    def __call__(self, *arguments: Any) -> Array:
        leaves, tree = jax.tree.flatten(arguments)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        if not any(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
            raise ValueError(
                f"An external function takes real arrays, not all empty; got {arguments!r:.200}."
            )
        signature = Signature(tree, tuple(leaf.shape for leaf in leaves))
        inputs = jnp.concatenate([leaf.ravel() for leaf in leaves], dtype=float)
        if self._function.returns_gradient:
            return _call_with_gradient(self._function, signature, inputs)
        return _bind_call(self._function, signature, inputs)[0]


def wrap_external(
    fn: Callable[..., Any],
    *,
    returns_gradient: bool = False,
    vectorized: bool = False,
    pool: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> ExternalFunction:
    """Make a log likelihood that is not written in JAX callable in a model or a log density.

    The kernels treat it as expensive. They call it once per point, and not at all where the other
    terms of the density, such as the prior, are zero or negligible. NaN or -∞ rejects a point.

    Args:
        fn: takes float64 NumPy arrays, or pytrees of them, and returns one real number.
        returns_gradient: `fn` returns `(value, gradient)`. The gradient is shaped like the
            argument, or like the tuple of the arguments if there are several.
        vectorized: `fn` takes a batch of points on a leading axis, and returns a value for each.
        pool: anything with a `map` that returns results in order, such as an executor of
            `concurrent.futures`, Dask or mpi4py, or a `multiprocessing` pool.
        checkpoint: a file to which each result is appended. The same program, run again with the
            same key, reads them back and goes on from where it was interrupted.

    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> log_likelihood = sb.wrap_external(lambda x: -50 * np.sum((x - 3) ** 2))
    >>> def model():
    ...     numpyro.factor("data", log_likelihood(numpyro.sample("x", dist.Normal(0.0, 10.0))))
    >>> mcmc = numpyro.infer.MCMC(sb.SchrodingerFollmer(model), num_warmup=1000, num_samples=1000)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    3
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, not {type(fn).__name__}.")
    if pool is not None and not callable(getattr(pool, "map", None)):
        raise TypeError(f"`pool` must have a `map` method, such as an executor's; got {pool!r}.")
    return ExternalFunction(
        HostFunction(fn, bool(returns_gradient), bool(vectorized), pool, checkpoint)
    )
