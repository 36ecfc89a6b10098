"""A fitted reference q on the host, and the one rule by which a richer fit is kept."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from numpyro_sb.adaptation.conditional_fit import invert_conditional_map
from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.marginal_fit import invert_marginal_map
from numpyro_sb.mcmc.mixture import Mixture, select_tail_scale
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import SamplerConfig

NEGLIGIBLE_MASS = 1e-3
# Evaluations per effective draw grow about in proportion to KL(π ‖ q) plus this offset.
_KL_OFFSET = 0.4
_OUTLIER_NATS = 5.0
_WIDENING = 2.5


def invert_transport(transport: Transport, positions: np.ndarray) -> np.ndarray:
    return invert_marginal_map(
        transport.marginal, invert_conditional_map(transport.conditional, positions)
    )


def pull_back_draws(transport: Transport, draws: Draws) -> Draws:
    """The same draws in the transport's latent space."""
    latent = invert_transport(transport, draws.points)
    image = transport.apply(latent)
    return Draws(
        latent,
        draws.log_density + image.log_det,
        transport.pull_back(latent, image, draws.gradient),
    )


class Reference(NamedTuple):
    """The mixture is not padded. `mode_labels` says which mode each component belongs to."""

    transport: Transport
    mixture: Mixture
    mode_labels: np.ndarray

    @property
    def mode_count(self) -> int:
        return len(np.unique(self.mode_labels))

    def draw_latent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        mixture, dim = self.mixture, self.mixture.components.mean.shape[1]
        labels = mixture.select_label(rng.random(count))
        points = rng.standard_normal((dim, count)) * select_tail_scale(rng.random(count), dim)
        for label in np.unique(labels):
            points[:, labels == label] = mixture.get_component(label).unwhiten(
                points[:, labels == label]
            )
        return points

    def assign_modes(self, latent: np.ndarray) -> np.ndarray:
        """The mode of the component that is most responsible for each point."""
        return self.mode_labels[self.mixture.compute_log_terms(latent).argmax(0)]

    def compute_log_weights(self, latent_draws: Draws) -> np.ndarray:
        """log f = log π - log q."""
        return latent_draws.log_density - logsumexp(
            self.mixture.compute_log_terms(latent_draws.points), 0
        )

    def draw_weighted(self, evaluator: DensityEvaluator, count: int) -> tuple[Draws, np.ndarray]:
        """Draws from q in the target's coordinates, and their log f."""
        latent = self.draw_latent(evaluator.rng, count)
        _, positions, log_det = self.transport.apply(latent)
        draws = evaluator.evaluate(positions)
        log_weights = self.compute_log_weights(Draws(latent, draws.log_density + log_det, latent))
        return draws, np.where(np.isnan(log_weights), -np.inf, log_weights)

    def widen(self) -> Reference:
        """A proposal for the tails: wider components, with flatter weights."""
        components, weights, count = self.mixture
        factor = 1 + (_WIDENING - 1) * min(1, 2 / components.mean.shape[1] ** 0.5)
        weights = weights**0.5 / (weights**0.5).sum()
        return self._replace(mixture=Mixture(components.rescale(factor), weights, count))

    def estimate_microseconds(self, config: SamplerConfig, *, with_gradient: bool) -> float:
        """CPU time for one evaluation of the target within a move."""
        marginal, conditional = self.transport
        product = 1e-4 * config.dim * config.rank * (1 + (config.rank < config.dim))
        own = (
            0.1
            + 0.008 * config.dim
            + int(self.mixture.count) * (0.04 + 0.003 * config.dim + 2 * product)
        )
        maps = 0.015 * config.dim * (marginal.is_active + 2 * conditional.is_active)
        maps += (
            1e-4 * config.dim**2 * conditional.uses_matrix
            + 0.03 * config.dim * conditional.uses_series
        )
        return float(
            own
            + (
                config.gradient_microseconds + 2 * maps
                if with_gradient
                else config.value_microseconds + maps
            )
        )


def estimate_divergence(log_weights: np.ndarray) -> float:
    """KL(π ‖ q), from the spread of log f at draws from π."""
    low, high = np.quantile(log_weights, [0.07, 0.93])
    return float(((high - low) / 3) ** 2 / 2)


def estimate_divergences(held_out_log_weights: Sequence[np.ndarray]) -> np.ndarray:
    """KL(π ‖ q) of several candidates, from log f at the same draws, to which none was fitted."""
    excess = np.array(held_out_log_weights)
    excess -= np.nan_to_num(np.median(excess, 1), nan=np.inf).min()
    # Large values count by their logs, so that a few outliers do not decide alone.
    means = np.where(excess > 0, _OUTLIER_NATS * np.log1p(excess / _OUTLIER_NATS), excess).mean(1)
    means = np.where(np.isfinite(means), means, np.inf)
    return means - means.min() + estimate_divergence(held_out_log_weights[int(means.argmin())])


def select_cheapest(
    config: SamplerConfig,
    candidates: Sequence[Reference],
    held_out_log_weights: Sequence[np.ndarray],
) -> int:
    """The index of the candidate whose effective draws are predicted to cost least.

    Walkers stick where f is large, so its upper tail counts beside the divergence. Estimated costs
    are rough, and count by their square roots.
    """
    excess = np.minimum([each - np.median(each) for each in held_out_log_weights], _OUTLIER_NATS)
    tails = np.log(np.exp(np.maximum(excess, 0)).mean(1))
    costs = np.sqrt(
        [
            each.estimate_microseconds(config, with_gradient=config.has_gradient)
            for each in candidates
        ]
    )
    return int(
        np.argmin(
            np.nan_to_num(
                costs * (estimate_divergences(held_out_log_weights) + tails + _KL_OFFSET),
                nan=np.inf,
            )
        )
    )
