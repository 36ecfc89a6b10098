"""The sampler of Huang et al. (2021) as a move: the end of a whole Euler path is proposed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_sb.mcmc.component import compute_radial_log_density
from numpyro_sb.mcmc.moves import Proposal, Variates, evaluate_value
from numpyro_sb.mcmc.types import Density, EulerConfig, KernelParameters, SweepState
from numpyro_sb.numerics.heat import as_log_value, log_heat_kernel
from numpyro_sb.numerics.noise import derive_seed
from numpyro_sb.processes.drifts import monte_carlo_drift
from numpyro_sb.processes.sde import brownian_bridge, simulate


def propose_euler_path(
    variates: Variates,
    state: SweepState,
    parameters: KernelParameters,
    density: Density,
    euler: EulerConfig,
) -> Proposal:
    """Simulate the Föllmer process from a component of q to that component's part of π.

    A path's weight w is f at its end times the Brownian density of its steps over their Euler
    density. Under π the current state's own path is a Brownian bridge, so one is drawn and weighted
    in the same way. Accepting with probability min(1, w' / w) is then exact.
    """
    transport, mixture = parameters.transport, parameters.mixture
    (dim, count), times = state.whitened.shape, jnp.linspace(0.0, 1.0, euler.num_steps + 1)
    key = jax.random.wrap_key_data(derive_seed(*variates.noise), impl="threefry2x32")

    def evaluate(latent: Array) -> tuple[Any, Array]:
        new = evaluate_value(density, transport, latent, state.evaluation)
        return new, new.log_density + new.log_det - mixture.assign_labels(
            variates.label[: latent.shape[1]], latent
        )[0]

    def make_process(key: Array, label: Array) -> tuple[Any, Any]:
        def compute_log_f(u: Array) -> Array:
            tails = compute_radial_log_density(u) - log_heat_kernel(u, 1.0)
            return as_log_value(
                evaluate(mixture.get_component(label).unwhiten(u[:, None]))[1] + tails
            )

        return compute_log_f, monte_carlo_drift(
            key, compute_log_f, num_draws=euler.num_draws, form="stein", wide_draws=False
        )

    def simulate_paths(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        key, new_label, old_label, old_end = inputs
        keys = jax.random.split(key, 4)
        log_f, drift = make_process(keys[0], new_label)
        new = simulate(keys[1], drift, jnp.zeros(dim), times, log_potential=log_f, keep_paths=False)
        log_f, drift = make_process(keys[2], old_label)
        bridge = brownian_bridge(keys[3], 0.0, old_end, times)
        control = lax.map(lambda step: drift(*step), (bridge[:-1], times[:-1]))
        girsanov = jnp.sum(control * (jnp.diff(bridge, axis=0) - control / (2 * euler.num_steps)))
        end = mixture.get_component(new_label).unwhiten(new.end[:, None])[:, 0]
        return end, new.log_weight - (log_f(old_end) - girsanov)

    labels = mixture.select_label(variates.first)
    inputs = jax.random.split(key, count), labels, state.label, state.whitened.T
    # On a CPU the heat-kernel draws are batch enough.
    batch_size = None if jax.default_backend() == "cpu" else min(count, 16)
    ends, log_ratio = lax.map(simulate_paths, inputs, batch_size=batch_size)
    new, log_weight = evaluate(ends.T)
    log_correction = (log_ratio if euler.is_corrected else 0) - (log_weight - state.log_weight)
    return Proposal(new, labels, log_correction, jnp.full(count, jnp.nan))
