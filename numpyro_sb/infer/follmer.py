"""The Schrödinger–Föllmer kernel."""

import dataclasses
from typing import Any, Literal

from numpyro_sb.infer.kernel import FollmerKernel
from numpyro_sb.mcmc.types import EulerConfig
from numpyro_sb.numerics.arguments import validate_count


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SchrodingerFollmer(FollmerKernel):
    """A drop-in replacement for `NUTS` that also weighs separate modes and gives the evidence.

    The Föllmer process dX = ∇log h(X, t) dt + dB ends at the posterior π, where h is f = π / q
    smoothed by the heat kernel and q is the distribution of the uncontrolled end. Warm-up fits
    q. Each move then bridges back from the last draw and proposes a new end from the heat kernel,
    which leaves π invariant: the kernel is exact, and has nothing to tune.

    Args:
        model: a NumPyro model.
        potential_fn: instead of a model, -log π of any pytree; `run` then needs `init_params`.
        init_strategy: a NumPyro init strategy. It adds to the starts of the mode search.
        forward_mode_differentiation: insist on forward mode. By default the kernel takes reverse
            mode, or forward mode, or no gradient, whichever JAX can first compute.
        use_gradient: set to false where a gradient exists but misleads, or costs too much.
        num_walkers: walkers per chain. The default suits the device and the model's cost.
        method: `"euler"` takes the sampler of Huang et al. (2021) instead: whole paths by Euler
            steps with a Monte Carlo drift. It is far slower, and the next four apply only to it.
        num_steps: Euler steps per path; 16 by default.
        num_draws: heat-kernel draws behind each step's drift; 32 by default.
        start: `"fitted"`, or `"standard"` for the paper's q = N(0, I).
        corrected: whether paths are accepted by their weights. If not, the draws are biased.
        use_float64: compute in float64 even if JAX is in float32; draws keep JAX's type. Set it
            to false on a device whose float64 is slow, if the model is accurate in float32.
        warm_start: a finished run with latent sites of the same shapes. Warm-up then starts from
            its fit, and redoes only what no longer suits this model and its data.

    >>> import jax, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> def model():
    ...     numpyro.sample("x", dist.Normal(3.0, 1.0))
    >>> kernel = sb.SchrodingerFollmer(model)
    >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000)
    >>> mcmc.run(jax.random.key(0))
    >>> round(float(mcmc.get_samples()["x"].mean()))
    3
    """

    method: Literal["sweep", "euler"] = "sweep"
    num_steps: int | None = None
    num_draws: int | None = None
    start: Literal["fitted", "standard"] = "fitted"
    corrected: bool = True

    def __post_init__(self, warm_start: Any) -> None:
        super().__post_init__(warm_start)
        if self.method not in ("sweep", "euler"):
            raise ValueError(f"method must be 'sweep' or 'euler', not {self.method!r}.")
        if not isinstance(self.start, str) or self.start not in ("fitted", "standard"):
            raise ValueError(f"start must be 'fitted' or 'standard', not {self.start!r}.")
        if self.method == "euler":
            steps = validate_count(16 if self.num_steps is None else self.num_steps, "num_steps")
            draws = validate_count(32 if self.num_draws is None else self.num_draws, "num_draws")
            self.euler = EulerConfig(steps, draws, bool(self.corrected), self.start == "fitted")
            return
        for name in "num_steps", "num_draws", "start", "corrected":
            if (value := getattr(self, name)) != getattr(SchrodingerFollmer, name):
                raise ValueError(f"{name}={value!r} needs method='euler'.")
