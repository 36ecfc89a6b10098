"""The soft-constrained Schrödinger bridge as a kernel."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import MCMC

from numpyro_sb.adaptation.estimators import estimate_by_importance
from numpyro_sb.infer import references
from numpyro_sb.infer.evidence import estimate_evidence
from numpyro_sb.infer.kernel import FollmerKernel
from numpyro_sb.infer.model import Structure
from numpyro_sb.infer.run import Run
from numpyro_sb.infer.sampling import sample
from numpyro_sb.infer.target import Arguments
from numpyro_sb.numerics.arguments import (
    compute_soft_exponent,
    validate_positive,
    validate_random_key,
)
from numpyro_sb.numerics.heat import log_heat_kernel
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction

# Above this, differences of log evidences would have their errors multiplied by too much.
_LARGE_BETA = 3.0


class OptimalCost(NamedTuple):
    """The `value` of a soft-constrained bridge's optimal cost, and its `standard_error`."""

    value: float
    standard_error: float


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SoftSchrodingerBridge(FollmerKernel):
    """An exact kernel for πᵃp¹⁻ᵃ, a = β / (1 + β). **A finite β does not sample the posterior.**

    It samples where a diffusion ends that is steered towards the posterior π at the least cost
    E ∫ ‖u‖² / (2σ²) dt + β KL(Law(X_T) ‖ π) (Garg, Zhang and Zhou 2024); p is where it would end
    unsteered. Use it to temper a likelihood that you distrust, to blend two posteriors, or to
    see how a conclusion depends on the weight of the data.

    Args:
        beta: from 0, which gives p, to infinity, which gives π.
        start: where the Brownian motion starts, in unconstrained coordinates: a number, or values
            by site. Unless there is a `reference`, p = N(start, σ²T I).
        sigma: σ, the motion's noise.
        horizon: T, the time at which it ends.
        reference: another p. `"prior"` gives the power posterior. Or a model, which is given the
            same arguments if it takes any; a dict of distributions by site; or a log density of
            the dict of all sites' values. Sites that a model or dict omits keep their prior.

    The other arguments are those of `SchrodingerFollmer`.

    >>> import jax, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> def model():
    ...     numpyro.sample("x", dist.Normal(4.0, 1.0))
    >>> kernel = sb.SoftSchrodingerBridge(model, beta=1.0)
    >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    2
    """

    beta: float
    start: Any = 0.0
    sigma: float = 1.0
    horizon: float = 1.0
    reference: Any = None

    def __post_init__(self, warm_start: Any) -> None:
        super().__post_init__(warm_start)
        compute_soft_exponent(self.beta)
        validate_positive(self.sigma, "sigma")
        validate_positive(self.horizon, "horizon")
        references.check_reference(self.reference, has_model=self.model is not None)
        self.beta, self.sigma, self.horizon = map(float, (self.beta, self.sigma, self.horizon))

    def structure(self, arguments: Arguments, initial: Any) -> Structure:
        structure = super().structure(arguments, initial)
        # A wrong reference is an error even at β = ∞, which never evaluates it.
        jax.eval_shape(
            partial(self._compute_log_reference, structure, arguments),
            jnp.zeros(structure.layout.dim),
        )
        softened = f"beta is {self.beta:g}, so Z is that of the softened target."
        return structure._replace(
            caveats=structure.caveats + (softened,) * math.isfinite(self.beta)
        )

    def _compute_log_reference(
        self, structure: Structure, arguments: Arguments, flat: Array
    ) -> Array:
        if self.reference is None:
            offset = flat - references.flatten_start(self.start, structure.layout)
            return log_heat_kernel(offset, self.sigma**2 * self.horizon)
        position = structure.layout.unflatten(flat)
        if self.model is None:
            return self.reference(position)
        if isinstance(self.reference, str):
            return references.compute_log_prior(self.bind(arguments), structure, position)
        return references.compute_log_reference(
            self.reference, self.bind(arguments), structure, position
        )

    def log_density(self, structure: Structure, arguments: Arguments, flat: Array) -> Array:
        slack = 1 / (1 + self.beta)
        terms = (1 - slack, super().log_density), (slack, self._compute_log_reference)
        return jnp.asarray(
            sum(power * term(structure, arguments, flat) for power, term in terms if power)
        )

    def _trace_functions(
        self, tracer: FunctionTracer, structure: Structure, arguments: Arguments
    ) -> dict[str, TracedFunction]:
        parts = {"log_posterior": super().log_density, "log_reference": self._compute_log_reference}
        flat = np.zeros(structure.layout.dim)
        traced = {
            name: tracer.trace(partial(part, structure, arguments), flat)
            for name, part in parts.items()
        }
        return super()._trace_functions(tracer, structure, arguments) | traced

    def optimal_cost(self, key: Array, run: MCMC) -> OptimalCost:
        """The least cost, -(1 + β) log ∫ πᵃp¹⁻ᵃ for normalised π and p; KL(π ‖ p) at β = ∞.

        It samples π, and p unless that is Brownian, for their normalisers. The result is a Monte
        Carlo estimate, with a `value` and a `standard_error`.
        """
        validate_random_key(key)
        view = Run.from_result(run)
        if view.kernel is not self:
            raise ValueError("`run` must be a run of this kernel.")
        if self.beta == 0:
            return OptimalCost(0.0, 0.0)
        target, points = (
            view.target,
            np.concatenate([chain.buffer.position for chain in view.chains]),
        )
        log_pi, log_p = target.functions["log_posterior"], target.functions["log_reference"]

        def estimate_normaliser(finished: Run, name: str) -> np.ndarray:
            evidence = estimate_evidence(finished)
            if not evidence.reliable:
                raise ValueError(
                    f"The normaliser of the {name} is not reliable. {' '.join(evidence.notes)}"
                )
            return np.array([evidence.value, evidence.standard_error])

        def integrate(key: Array, log_density: TracedFunction, name: str) -> np.ndarray:
            options: Any = {
                "use_gradient": self.differentiation != "none",
                "use_float64": target.use_x64,
            }
            own = sample(
                key,
                log_density,
                points[0, 0],
                num_samples=view.num_chains * view.num_draws,
                **options,
            )
            return estimate_normaliser(Run.from_result(own), name)

        keys, beta = jax.random.split(key), self.beta
        pi = integrate(keys[0], log_pi, "posterior")
        p = np.zeros(2) if self.reference is None else integrate(keys[1], log_p, "reference")
        if beta < _LARGE_BETA:
            terms = [-(1 + beta) * estimate_normaliser(view, "softened target"), beta * pi, p]
        else:
            # 1 / ∫ πᵃp¹⁻ᵃ is the mean of (π / p)¹⁻ᵃ over this run's draws.
            with jax.enable_x64(target.use_x64):
                flat = jnp.asarray(points.reshape(-1, points.shape[-1]), float)
                log_ratios = np.asarray(jax.lax.map(lambda x: log_pi(x) - log_p(x), flat), float)
            scale = min(1 + beta, 1e6)
            estimate = estimate_by_importance(log_ratios.reshape(points.shape[:2]) / scale)
            terms = [scale * np.array(estimate[:2]), -pi, p]
        values, errors = np.transpose(terms)
        return OptimalCost(float(values.sum()), float(np.linalg.norm(errors)))
