"""Refit the reference to draws, keeping each refinement only if held-out draws say that it pays."""

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian, is_usable
from numpyro_sb.adaptation.marginal_fit import fit_marginal_map
from numpyro_sb.adaptation.mixture_fit import refit_components, split_components
from numpyro_sb.adaptation.reference import (
    Reference,
    estimate_divergences,
    pull_back_draws,
    select_cheapest,
)
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import ConditionalMap, MarginalMap, Transport
from numpyro_sb.mcmc.types import SamplerConfig

_MIN_SPLIT_GAIN = 0.03  # in nats


def split_draws(draws: Draws) -> tuple[Draws, Draws]:
    """Training and held-out draws, of different walkers."""
    boundary = 3 * draws.size // 4
    return draws.take(slice(boundary)), draws.take(slice(boundary, None))


def _is_finite(draws: Draws) -> bool:
    return all(np.isfinite(np.square(x).sum()) for x in draws)


def _fit_single(config: SamplerConfig, transport: Transport, latent: Draws) -> Reference:
    gaussian = fit_gaussian(
        latent.points, latent.gradient if config.has_gradient else None, config.rank
    )
    return Reference(transport, Mixture.from_components([gaussian]), np.zeros(1, int))


def _select_transport(
    config: SamplerConfig, pairs: list[tuple[Transport, Draws]]
) -> tuple[Transport, Draws]:
    """Among transports, each with the draws in its latent space."""
    if len(pairs) == 1:
        return pairs[0]
    halves = [split_draws(latent) for _, latent in pairs]
    fits = [_fit_single(config, pair[0], half[0]) for pair, half in zip(pairs, halves, strict=True)]
    log_weights = [fit.compute_log_weights(half[1]) for fit, half in zip(fits, halves, strict=True)]
    return pairs[select_cheapest(config, fits, log_weights)]


def _add_marginal_map(
    config: SamplerConfig, transport: Transport, latent: Draws, effective_count: float
) -> list[tuple[Transport, Draws]]:
    """The transport as it is, and with a marginal map if some marginal needs one."""
    gaussian = _fit_single(config, transport, latent).mixture.get_component(0)
    gradient = latent.gradient if config.has_gradient else None
    marginal = fit_marginal_map(latent.points, gradient, gaussian, effective_count)
    if not marginal.is_active:
        return [(transport, latent)]
    alone = Transport(marginal, ConditionalMap.make_identity(config.dim, 0))
    return [
        (transport, latent),
        (transport._replace(marginal=marginal), pull_back_draws(alone, latent)),
    ]


def refit_transport(
    config: SamplerConfig,
    reference: Reference,
    draws: Draws,
    conditionals: list[ConditionalMap],
    effective_count: float,
) -> Reference:
    """One Gaussian, behind the best of `conditionals` and the marginal maps that suit it.

    Standardised effects have their prior's tails, so the best active map is compared with the
    identity only after each has its marginal maps.
    """
    identity = MarginalMap.make_identity(config.dim)
    transports = [Transport(identity, conditional) for conditional in conditionals]
    pairs = [(each, pull_back_draws(each, draws)) for each in transports]
    pairs = [pair for pair in pairs if _is_finite(pair[1])]
    finalists = []
    for is_active in False, True:
        if group := [pair for pair in pairs if pair[0].conditional.is_active == is_active]:
            finalists += _add_marginal_map(
                config, *_select_transport(config, group), effective_count
            )
    if not (finalists := [pair for pair in finalists if _is_finite(pair[1])]):
        return reference
    fitted = _fit_single(config, *_select_transport(config, finalists))
    return fitted if is_usable(fitted.mixture.get_component(0)) else reference


def refit_mixture(
    evaluator: DensityEvaluator, reference: Reference, draws: Draws, *, can_split: bool
) -> Reference:
    """Keep the components, refit them to the gradients or to the moments, or split them."""
    config, latent = evaluator.config, pull_back_draws(reference.transport, draws)
    training, held_out = split_draws(latent)
    options = [False, True][: 1 + config.has_gradient]

    candidates = [
        *(refit_components(reference, training, use_gradient=option) for option in options),
        reference,
    ]
    log_weights = [each.compute_log_weights(held_out) for each in candidates]
    split, stalled_count = candidates[select_cheapest(config, candidates, log_weights)], 0
    # The first split of a symmetric shape may gain nothing, so one more is tried after it.
    while (
        can_split
        and stalled_count < 2
        and (finer := split_components(split, training, config.max_components, evaluator.rng))
    ):
        candidates.append(split := finer)
        log_weights.append(split.compute_log_weights(held_out))
        divergences = estimate_divergences(log_weights)
        stalled_count = (
            0 if divergences[-1] < divergences[:-1].min() - _MIN_SPLIT_GAIN else stalled_count + 1
        )
    index = select_cheapest(config, candidates, log_weights)
    return (
        refit_components(reference, latent, use_gradient=options[index])
        if index < len(options)
        else candidates[index]
    )
