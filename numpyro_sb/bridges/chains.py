"""Markov chains that can be reversed in closed form: finite ones and linear-Gaussian ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from numpyro_sb.bridges.closed_form import Gaussian
from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points, matmul


def _accumulate_states(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    """`first` and the state after each step, stacked."""
    _, later = jax.lax.scan(lambda state, x: (step(state, x),) * 2, first, inputs)
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)


class FiniteChain(NamedTuple):
    """A Markov chain on S states with N steps. Exact.

    Both fields hold *log* probabilities: `initial` has shape (S,), and `log_transitions` (N, S, S).

    >>> import jax.numpy as jnp
    >>> from numpyro_sb.bridges import FiniteChain
    >>> chain = FiniteChain(jnp.log(jnp.array([1.0, 0.0])), jnp.log(jnp.full((1, 2, 2), 0.5)))
    >>> chain.marginals.round(3).tolist()
    [[1.0, 0.0], [0.5, 0.5]]
    """

    initial: Array
    log_transitions: Array

    @property
    def transitions(self) -> Array:
        """P(X_{k+1} = j | X_k = i) at [k, i, j]."""
        return jnp.exp(self.log_transitions)

    @property
    @jax.jit
    def marginals(self) -> Array:
        """The distribution at each time, shape (N + 1, S)."""
        return jnp.exp(self._compute_log_marginals())

    @property
    @jax.jit
    def coupling(self) -> Array:
        """The joint distribution of the first and last states, shape (S, S)."""
        joint = jnp.diag(jnp.exp(self.initial))
        return jax.lax.scan(lambda p, step: (matmul(p, step), None), joint, self.transitions)[0]

    @jax.jit
    def reverse(self) -> "FiniteChain":
        """The same paths backwards, by Bayes' rule. An unvisited state maps to itself."""
        logs = self._compute_log_marginals()
        backward = jnp.swapaxes(logs[:-1, :, None] + self.log_transitions, 1, 2)
        visited = logs[1:, :, None] > -jnp.inf
        backward = jnp.where(visited, backward, jnp.log(jnp.eye(len(self.initial)))[None])
        return FiniteChain(logs[-1], jax.nn.log_softmax(backward)[::-1])

    def paths(self, key: Array, x0: ArrayLike) -> Array:
        """Draw the states at all N + 1 times from the states `x0`, along a new last axis."""
        states, size = arguments.validate_finite(x0, "x0"), len(self.initial)
        message = f"x0 must hold state numbers from 0 to {size - 1}"
        arguments.require_condition(states, lambda s: (s >= 0) & (s < size) & (s % 1 == 0), message)
        return self._sample_paths(arguments.validate_random_key(key), states)

    @jax.jit
    def _sample_paths(self, key: Array, states: Array) -> Array:
        def step(state: Array, inputs: tuple[Array, Array]) -> Array:
            return jax.random.categorical(inputs[0], inputs[1][state]).astype(int)

        def draw_path(path_key: Array, start: Array) -> Array:
            keys = jax.random.split(path_key, len(self.log_transitions))
            return _accumulate_states(step, start[0], (keys, self.log_transitions))

        return map_points(draw_path, states.astype(int)[..., None], key=key)

    def transport(self, key: Array, x0: ArrayLike) -> Array:
        """Draw the last state from each first state."""
        return self.paths(key, x0)[..., -1]

    def end_error(self, target: Array) -> Array:
        """The L1 distance of the last state's distribution from the log probabilities `target`."""
        return jnp.sum(jnp.abs(self.marginals[-1] - jnp.exp(target)))

    def _compute_log_marginals(self) -> Array:
        def step(distribution: Array, transitions: Array) -> Array:
            return jax.nn.logsumexp(distribution[:, None] + transitions, axis=0)

        return _accumulate_states(step, self.initial, self.log_transitions)


class GaussianChain(NamedTuple):
    """X₀ ~ initial and X_{k+1} = matrices[k] X_k + offsets[k] + N(0, covariances[k]). Exact.

    >>> import jax.numpy as jnp
    >>> from numpyro_sb.bridges import Gaussian, GaussianChain
    >>> one = jnp.ones((1, 1, 1))
    >>> chain = GaussianChain(Gaussian(jnp.zeros(1), jnp.eye(1)), one, jnp.zeros((1, 1)), one)
    >>> chain.marginals.covariance.ravel().tolist()
    [1.0, 2.0]
    """

    initial: Gaussian
    matrices: Array
    offsets: Array
    covariances: Array

    @property
    @jax.jit
    def marginals(self) -> Gaussian:
        """The means, shape (N + 1, d), and covariances at each time."""

        def step(distribution: Gaussian, move: tuple[Array, ...]) -> Gaussian:
            matrix, offset, noise = move
            covariance = _transform_covariance(matrix, distribution.covariance) + noise
            return Gaussian(matmul(matrix, distribution.mean) + offset, covariance)

        return _accumulate_states(step, self.initial, self[1:])

    @property
    @jax.jit
    def cross_covariance(self) -> Array:
        """Cov(X₀, X_N), with rows for X₀."""
        first = self.initial.covariance
        return jax.lax.scan(lambda c, matrix: (matmul(c, matrix.T), None), first, self.matrices)[0]

    @jax.jit
    def reverse(self) -> "GaussianChain":
        """The same paths backwards, by Gaussian conditioning."""
        means, covariances = self.marginals
        gains = jnp.linalg.solve(covariances[1:], matmul(self.matrices, covariances[:-1])).mT
        offsets = means[:-1] - matmul(gains, means[1:, :, None])[..., 0]
        # Joseph's form of the conditional covariance stays positive definite under rounding.
        kept = jnp.eye(means.shape[1])[None] - matmul(gains, self.matrices)
        noises = _transform_covariance(kept, covariances[:-1]) + _transform_covariance(
            gains, self.covariances
        )
        last = Gaussian(means[-1], covariances[-1])
        return GaussianChain(last, gains[::-1], offsets[::-1], noises[::-1])

    def paths(self, key: Array, x0: ArrayLike) -> Array:
        """Draw all N + 1 states from `x0`, of shape (..., d); the result is (..., N + 1, d)."""
        starts = PointLayout((self.initial.mean.shape,)).flatten(x0, "x0")
        return self._sample_paths(arguments.validate_random_key(key), starts)

    @jax.jit
    def _sample_paths(self, key: Array, starts: Array) -> Array:
        roots = jnp.linalg.cholesky(self.covariances)

        def draw_path(path_key: Array, start: Array) -> Array:
            noise = jax.random.normal(path_key, (*self.offsets.shape, 1), start.dtype)
            increments = self.offsets + matmul(roots, noise)[..., 0]
            return _accumulate_states(
                lambda x, s: matmul(s[0], x) + s[1], start, (self.matrices, increments)
            )

        return map_points(draw_path, starts, key=key)

    def transport(self, key: Array, x0: ArrayLike) -> Array:
        """Draw the last state from each first state."""
        return self.paths(key, x0)[..., -1, :]

    def end_error(self, target: Gaussian) -> Array:
        """The largest error in the last mean and covariance, once `target` is whitened."""
        means, covariances = self.marginals
        identity = jnp.eye(len(target.mean))
        whiten = solve_triangular(jnp.linalg.cholesky(target.covariance), identity, lower=True)
        return jnp.maximum(
            jnp.max(jnp.abs(matmul(whiten, means[-1] - target.mean))),
            jnp.max(jnp.abs(_transform_covariance(whiten, covariances[-1]) - identity)),
        )


def _transform_covariance(matrix: Array, covariance: Array) -> Array:
    product = matmul(matmul(matrix, covariance), matrix.mT)
    return (product + product.mT) / 2
