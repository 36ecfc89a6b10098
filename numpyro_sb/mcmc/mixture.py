"""The reference q in the transport's latent space: a mixture of Brownian motions' end points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_sb.mcmc.component import (
    TAIL_WEIGHT,
    AnyArray,
    MixtureComponent,
    add_logs,
    compute_radial_log_density,
    compute_tail_scale,
)
from numpyro_sb.numerics.namespaces import fori_loop, get_namespace

NO_LABEL = np.int32(-1)


def select_tail_scale(uniform: AnyArray, dim: int) -> AnyArray:
    """The scale of the part of a component that each uniform variate selects."""
    return 1 + (uniform < TAIL_WEIGHT) * (compute_tail_scale(dim) - 1)


class Mixture(NamedTuple):
    """Stacked components. The first `count` are in use, so that refitting never recompiles."""

    components: MixtureComponent
    weights: AnyArray
    count: AnyArray  # type: ignore[assignment]

    @staticmethod
    def from_components(components: Sequence[MixtureComponent], weights: Any = (1.0,)) -> Mixture:
        stacked = MixtureComponent(*map(np.stack, zip(*components, strict=True)))
        return Mixture(stacked, np.divide(weights, np.sum(weights)), np.int32(len(components)))

    def pad(self, capacity: int) -> Mixture:
        def pad_array(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x, np.zeros((capacity - len(x), *x.shape[1:]))])

        return Mixture._make([*jax.tree.map(pad_array, self[:2]), self.count])

    def get_component(self, index: Any) -> MixtureComponent:
        return MixtureComponent(*(field[index] for field in self.components))

    def _fold(self, function: Callable[[Any, MixtureComponent, Any], Any], carry: Any) -> Any:
        def visit(index: Any, carry: Any) -> Any:
            return function(index, self.get_component(index), carry)

        return fori_loop(self.count, visit, carry)

    def apply_by_label(
        self, method: Callable[[MixtureComponent, AnyArray], AnyArray], label: AnyArray, x: AnyArray
    ) -> AnyArray:
        """`method` on each column of `x`, of the component that the column's label names."""
        xp = get_namespace(x)
        return self._fold(lambda k, part, out: xp.where(label == k, method(part, x), out), x)

    def select_label(self, uniform: AnyArray) -> AnyArray:
        """The component that each uniform variate selects, by weight."""
        xp = get_namespace(uniform)

        def count_below(k: Any, _: MixtureComponent, carry: Any) -> Any:
            label, total = carry
            return label + (uniform > total), total + self.weights[k]

        return self._fold(count_below, (xp.full(uniform.shape, -1, np.int32), 0.0))[0]

    def compute_log_terms(self, points: np.ndarray) -> np.ndarray:
        """log(weight × density), as (component, point)."""
        terms = [self.get_component(k).compute_log_density(points) for k in range(self.count)]
        return np.log(self.weights[: self.count, None]) + terms

    def assign_labels(
        self, uniform: Array, points: Array, given_label: AnyArray = NO_LABEL
    ) -> tuple[Array, Array, Array]:
        """log q, each point's component, and the points whitened by it.

        Where `given_label` is `NO_LABEL`, the component is drawn by its responsibility.
        """
        xp = get_namespace(points)
        log_heights = xp.log(self.weights) - self.components.log_det

        def add_component(k: Array, part: MixtureComponent, carry: Any) -> Any:
            log_total, label, whitened, uniform = carry
            own, k = part.whiten(points), k.astype(np.int32)
            term = compute_radial_log_density(own) + log_heights[k]
            log_total = add_logs(log_total, term)
            # Reservoir sampling. The variate is rescaled to be uniform again.
            threshold = xp.exp(term - log_total)
            is_drawn = uniform < threshold
            uniform = xp.where(
                is_drawn, uniform / threshold, (uniform - threshold) / (1 - threshold)
            )
            is_chosen = xp.where(given_label == NO_LABEL, is_drawn, given_label == k)
            return (
                log_total,
                xp.where(is_chosen, k, label),
                xp.where(is_chosen, own, whitened),
                uniform,
            )

        empty = (
            xp.full(len(uniform), xp.finfo(points.dtype).min),
            xp.zeros(len(uniform), np.int32),
        )
        return self._fold(add_component, (*empty, points, uniform))[:3]
