"""Iterative proportional fitting of a Markov chain, by forward and backward half steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.chains import FiniteChain, GaussianChain
from numpyro_sb.bridges.closed_form import Gaussian, check_gaussians
from numpyro_sb.bridges.feasibility import require_feasible_marginals
from numpyro_sb.bridges.labels import align_labels, get_labels
from numpyro_sb.numerics import arguments, ipf
from numpyro_sb.numerics.float64_derivatives import run_in_float64
from numpyro_sb.numerics.ipf_problem import Convergence
from numpyro_sb.numerics.logarithms import (
    check_log_weights,
    check_on_host,
    compute_log,
    normalize_logs,
)

Chain = FiniteChain | GaussianChain


class ChainFit(NamedTuple):
    """The result of `ChainIPF.solve`, exact up to its tolerance.

    `marginal_error` is the chain's `end_error`, and `num_iterations` counts pairs of half steps.

    >>> from numpyro_sb.bridges import gaussian_chain
    >>> fit = gaussian_chain(0.0, 1.0, 3.0, 0.5, noise=0.1, num_steps=2).solve()
    >>> bool(fit.converged), fit.chain.marginals.mean.shape
    (True, (3, 1))
    """

    chain: Chain
    converged: Array
    marginal_error: Array
    num_iterations: Array


class ChainIPF(NamedTuple):
    """The problem of the chain nearest in KL to `reference` that ends at `target`.

    Iterate 0 is the reference, started at the source. Odd iterates keep the backward transitions
    of the one before and end at the target. Even ones keep the forward transitions and start at
    the source. Each half step is exact.

    >>> from numpyro_sb.bridges import gaussian_chain
    >>> problem = gaussian_chain(0.0, 1.0, 3.0, 0.5, noise=0.1, num_steps=2)
    >>> [round(float(c.marginals.mean[-1, 0]), 3) for c in problem.iterates(2)]
    [0.0, 3.0]
    """

    reference: Chain
    target: Array | Gaussian

    def iterates(self, count: int) -> list[Chain]:
        """The first `count` iterates, each in forward time. None is claimed to be the solution."""
        chains = [self.reference]
        for index in range(1, arguments.validate_count(count, "count")):
            half_step = self._fit_target if index % 2 else self._fit_source
            chains.append(half_step(chains[-1]))
        return chains

    def solve(self, *, tolerance: float | None = None, max_iterations: int = 10_000) -> ChainFit:
        """Iterate until the chain that starts at the source ends at the target.

        `tolerance` bounds the chain's `end_error`; by default it is 1e-9, or 1e-5 in float32.

        Raises:
            ConvergenceError: if it is not met. Under `jit` or `vmap`, `converged` is false
                instead, and the chain is NaN.
        """
        threshold, iteration_limit = ipf.check_stopping_rule(tolerance, max_iterations)
        fit = run_in_float64(True, _solve, self, threshold, iteration_limit)
        ipf.require_convergence(Convergence(*fit[1:]), threshold)
        return fit

    @jax.jit
    def _fit_target(self, chain: Any) -> Chain:
        return chain.reverse()._replace(initial=self.target).reverse()

    def _fit_source(self, chain: Any) -> Chain:
        return chain._replace(initial=self.reference.initial)


@jax.jit
def _solve(problem: ChainIPF, tolerance: Array, max_iterations: Array) -> ChainFit:
    def measure_fit(chain: Any, num_iterations: Array) -> ChainFit:
        error = chain.end_error(problem.target)
        return ChainFit(chain, error <= tolerance, error, num_iterations)

    def iterate(fit: ChainFit) -> ChainFit:
        return measure_fit(
            problem._fit_source(problem._fit_target(fit.chain)), fit.num_iterations + 1
        )

    fit = jax.lax.while_loop(
        lambda fit: (fit.marginal_error > tolerance) & (fit.num_iterations < max_iterations),
        iterate,
        measure_fit(problem.reference, jnp.zeros_like(max_iterations)),
    )
    chain = jax.tree.map(lambda leaf: jnp.where(fit.converged, leaf, jnp.nan), fit.chain)
    return fit._replace(chain=chain)


def finite_chain(
    transitions: ArrayLike, source: ArrayLike, target: ArrayLike, *, num_steps: int | None = None
) -> ChainIPF:
    """The discrete-time Schrödinger problem for a chain on finitely many states.

    It is to minimise KL(P ‖ reference) over chains P with P₀ = source and P_N = target. Solving it
    is exact up to a tolerance.

    Args:
        transitions: shape (N, S, S), or (S, S) repeated `num_steps` times. Rows sum to one.
        source, target: the distributions of the first and last states; they are normalised.

    >>> from numpyro_sb.bridges import finite_chain
    >>> problem = finite_chain([[0.9, 0.1], [0.1, 0.9]], [1, 0], [0, 1], num_steps=2)
    >>> problem.solve().chain.marginals.round(3).tolist()
    [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
    """
    states = get_labels(transitions, -2)
    matrices = check_on_host(_check_transitions, align_labels(transitions, "transitions", states))
    if num_steps is None and matrices.ndim == 3:
        num_steps = len(matrices)
    size = matrices.shape[-1]
    log_matrices = arguments.as_floats(normalize_logs(compute_log(matrices)), "transitions")
    log_matrices = _broadcast_to_steps(log_matrices, num_steps, (size, size), "transitions")
    first = check_log_weights(align_labels(source, "source", states), size, "source")
    last = check_log_weights(align_labels(target, "target", states), size, "target")
    if not arguments.is_traced(log_matrices, first, last):
        reachable = np.eye(size, dtype=np.float32)
        for step in np.asarray(log_matrices):
            reachable = np.minimum(reachable @ np.isfinite(step), 1)
        require_feasible_marginals(reachable > 0, *np.exp(np.asarray([first, last], np.float64)))
    return ChainIPF(FiniteChain(first, log_matrices), last)


def _check_transitions(transitions: Any) -> Array:
    matrices = arguments.validate_finite(transitions, "transitions")
    shape = matrices.shape
    if matrices.ndim not in (2, 3) or matrices.size == 0 or shape[-1] != shape[-2]:
        raise ValueError(f"transitions must have shape (S, S) or (N, S, S); got {shape}")
    arguments.require_condition(matrices, lambda p: p >= 0, "transitions must not be negative")
    message = "each row of transitions must sum to one"
    return arguments.require_condition(
        matrices, lambda p: np.abs(p.sum(axis=-1) - 1) < 1e-4, message
    )


def gaussian_chain(
    mean0: ArrayLike,
    cov0: ArrayLike,
    mean1: ArrayLike,
    cov1: ArrayLike,
    *,
    noise: ArrayLike,
    num_steps: int,
    matrix: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> ChainIPF:
    """The discrete-time problem from N(mean0, cov0) to N(mean1, cov1), for a linear chain.

    The reference is X_{k+1} = matrix · X_k + offset + N(0, noise), by default a random walk.
    `matrix` has shape (d, d) and `offset` (d,); `noise` is a covariance, its diagonal or one
    variance. A leading axis of length `num_steps` on a full matrix or offset gives each step its
    own. Solving it is exact up to a tolerance.

    >>> from numpyro_sb.bridges import gaussian_chain
    >>> fit = gaussian_chain(0.0, 1.0, 3.0, 0.5, noise=0.1, num_steps=2).solve()
    >>> round(float(fit.chain.marginals.mean[1, 0]), 3)
    1.5
    """
    source, target = check_gaussians(mean0, cov0, mean1, cov1)
    dim = len(source.mean)
    noises = arguments.validate_finite(noise, "noise")
    if noises.ndim == 3:
        noises = jnp.stack([arguments.validate_covariance(step, dim, "noise") for step in noises])
    else:
        noises = arguments.validate_covariance(noises, dim, "noise")
    matrices = jnp.eye(dim) if matrix is None else arguments.validate_finite(matrix, "matrix")
    offsets = jnp.zeros(dim) if offset is None else arguments.validate_finite(offset, "offset")
    chain = GaussianChain(
        source,
        _broadcast_to_steps(matrices, num_steps, (dim, dim), "matrix"),
        _broadcast_to_steps(offsets, num_steps, (dim,), "offset"),
        _broadcast_to_steps(noises, num_steps, (dim, dim), "noise"),
    )
    return ChainIPF(chain, target)


def _broadcast_to_steps(
    array: Array, num_steps: int | None, shape: tuple[int, ...], name: str
) -> Array:
    full = (arguments.validate_count(num_steps, "num_steps"), *shape)
    if array.shape not in (shape, full):
        raise ValueError(f"{name} must have shape {shape} or {full}; got {array.shape}")
    return jnp.broadcast_to(array, full)
