"""`learn`: the checks and defaults of each method that is trained on two samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.bridges.learned.constrained import ConstrainedBridge
from numpyro_sb.bridges.learned.data import TrainingSample, make_standard_normal, prepare_sample
from numpyro_sb.bridges.learned.diagnostics import measure_fit, warn_if_out_of_range
from numpyro_sb.bridges.learned.dynamics import Coefficient, Dynamics, make_dynamics
from numpyro_sb.bridges.learned.flow_fit import check_flow_options, fit_flow
from numpyro_sb.bridges.learned.host import make_generator, require_untraced
from numpyro_sb.bridges.learned.iterative import AlternatingTrainer
from numpyro_sb.bridges.learned.mixture_fit import (
    LEARNING_RATE,
    MAX_COMPONENTS,
    choose_component_count,
    fit_mixture_bridge,
)
from numpyro_sb.bridges.learned.network import make_network
from numpyro_sb.bridges.learned.support_fit import fit_support_maps
from numpyro_sb.bridges.learned.training import Trainer, start_training
from numpyro_sb.bridges.reference import OrnsteinUhlenbeck, Sigma
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.logarithms import check_weights


class MethodConfig(NamedTuple):
    """A method's defaults, the options that it takes, and the template of its `FitWarning`."""

    num_updates: int
    num_rounds: int
    learning_rate: float
    options: set[str]
    advice: str


_NEURAL = {"network", "width"}
_ALTERNATING = _NEURAL | {"num_rounds", "num_steps"}
_IPF = MethodConfig(
    24_000,
    20,
    2.5e-3,
    _ALTERNATING | {"reference"},
    "Increase num_rounds and num_updates={num_updates}, or sigma={sigma:g}: IPF converges slowly "
    "if sigma is small relative to the data.",
)
METHODS = {
    "mixture": MethodConfig(
        6000,
        1,
        LEARNING_RATE,
        {"num_components"},
        "Increase num_components or num_updates={num_updates}, standardise the columns, or use "
        "method='dsbm'.",
    ),
    "flow": MethodConfig(
        16_000,
        1,
        5e-3,
        _NEURAL | {"path", "pairs"},
        "Increase num_updates={num_updates} or width; if training stopped early, use more points.",
    ),
    "dsb": _IPF,
    "dsbm": MethodConfig(
        24_000,
        4,
        5e-3,
        _ALTERNATING,
        "Increase num_updates={num_updates}, width or sigma={sigma:g}.",
    ),
    "fbsde": _IPF,
}


def learn(
    key: Array,
    source: Points | None,
    target: Points,
    *,
    method: str = "mixture",
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    reference: OrnsteinUhlenbeck | Coefficient | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    support: Any = None,
    num_components: int | None = None,
    path: str | None = None,
    pairs: str | None = None,
    network: Any = None,
    width: int | None = None,
    num_updates: int | None = None,
    num_rounds: int | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    progress_bar: bool = True,
) -> LearnedBridge:
    """Learn the bridge between two sampled distributions. Approximate; needs the `learn` extra.

    Every method but "flow" seeks the process P that minimises KL(P ‖ R) with P₀ = source and
    P_T = target, where the reference R is dX = f(X, t) dt + σ(t) dB. Unlike `sinkhorn`, the result
    ends at new points, and costs the same to use however large the samples were.

    Args:
        source, target: arrays with draws on the first axis, data frames, or dicts of draws.
            `source=None` means N(0, I).
        method: "mixture", a Gaussian-mixture potential; "dsbm", iterated bridge matching; "dsb",
            IPF by learned time reversals; "fbsde", IPF by likelihood training; or "flow",
            conditional flow matching.
        sigma: a number in the units of the data, or a JAX function of time. For "flow" it only
            sets how sharp the Sinkhorn pairs are.
        reference: for "dsb" and "fbsde", the drift f(x, t), a JAX function of one point, or an
            `OrnsteinUhlenbeck`. By default f = 0.
        source_weights, target_weights: non-negative; they are normalised.
        support: a NumPyro constraint that every transported point satisfies; or a list with one
            for each column, or a dict by column or site. The bridge is then learned in
            unconstrained coordinates, to which `sigma` and `reference` refer.
        num_components: for "mixture"; by default up to 64, as the samples allow.
        path: for "flow": "ot" (the default), or with `source=None` also "ve" or "vp".
        pairs: for "flow": "sinkhorn", the default between two samples, or "independent".
        network: an Equinox module that maps a standardised point of shape (d,) and a time in
            [0, 1] to shape (d,). Each direction trains its own copy.
        width: of the default network's three hidden layers; by default 4d, within 64 to 256.
        num_updates: the most gradient updates; a flow stops sooner if it overfits held-out
            points. The default depends on the method.
        num_rounds: pairs of backward and forward fits, for "dsbm", "dsb" and "fbsde". The last two
            end sooner once the marginals stop improving.
        num_steps: time steps of a simulated path, for the same three.
        batch_size: examples in each update; by default 256 on a CPU and 2,048 on an accelerator.
        learning_rate: Adam's largest rate.
        progress_bar: show progress on standard error.

    Returns:
        A `MixtureBridge`, a `NeuralBridge` or a `FlowBridge`; with `support`, a
        `ConstrainedBridge` around one of those.

    Raises:
        TrainingError: if a loss or a simulated path is not finite.

    Warns:
        FitWarning: if the trained bridge misses either sample by over 0.1 standard deviations
            beyond sampling noise, or if its ends cross an evident bound of a column that has no
            `support`.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> rng, key = np.random.default_rng(0), jax.random.key(0)
    >>> source, target = rng.normal(size=2000), rng.normal(rng.choice([-3, 3], 2000), 0.3)
    >>> bridge = bridges.learn(key, source, target, num_components=4, num_updates=500)
    >>> round(float(abs(bridge.transport(key, source)).mean()))
    3
    """
    rng = make_generator(key)
    options = {"reference": reference, "num_components": num_components, "path": path}
    options |= {"pairs": pairs, "network": network, "width": width}
    options |= {"num_rounds": num_rounds, "num_steps": num_steps}
    config, is_gaussian = _get_method_config(method, options), source is None
    if is_gaussian and source_weights is not None:
        raise ValueError("source_weights need a source; got source=None")
    example, label = (target, "target") if is_gaussian else (source, "source")
    data_layout = layout = PointLayout.from_points(example, label, batch_axes=1)
    target_points = layout.flatten_sample(target, "target")
    source_points = None if is_gaussian else layout.flatten_sample(source, "source")
    require_untraced(source_points, target_points, source_weights, target_weights, sigma, horizon)
    if support is not None:
        source_map, target_map = fit_support_maps(support, layout, source_points, target_points)
        layout = target_map.unconstrained_layout
        target_points = target_map.unconstrain_sample(rng, target_points)
        if source_points is not None:
            source_points = source_map.unconstrain_sample(rng, source_points)
    dynamics = make_dynamics(layout, reference, sigma, horizon)
    require_untraced(dynamics)
    # A diffusion's noise regularises it, and stopping by its held-out loss makes its ends worse.
    noise, holds_out = dynamics.variance**0.5, method == "flow"
    target_masses = check_weights(target_weights, len(target_points), "target_weights")
    last = prepare_sample(rng, target_points, target_masses, noise, "target", holds_out)
    if source_points is None:
        first = make_standard_normal(rng, layout.dim)
    else:
        source_masses = check_weights(source_weights, len(source_points), "source_weights")
        first = prepare_sample(rng, source_points, source_masses, noise, "source", holds_out)
    train = _prepare_method(rng, method, options, (first, last), dynamics, is_gaussian)
    num_updates = _get_or_default(num_updates, config.num_updates)
    learning_rate = _get_or_default(learning_rate, config.learning_rate)
    with start_training(rng, num_updates, batch_size, learning_rate, progress_bar) as trainer:
        bridge = train(trainer)
    advice = config.advice.format(num_updates=num_updates, sigma=float(dynamics.linear.sigma))
    # A flow's reversal is its inverse, so only one direction is learned.
    bridge, ends = measure_fit(rng, bridge, first, last, advice, method != "flow")
    is_free = np.ones(layout.dim, bool) if support is None else target_map.find_free_coordinates()
    warn_if_out_of_range(ends, np.asarray(target_points)[target_masses > 0], is_free, layout)
    if support is None:
        return bridge
    return ConstrainedBridge.from_maps(bridge, data_layout, source_map, target_map)


def _prepare_method(
    rng: np.random.Generator,
    method: str,
    options: dict[str, Any],
    samples: tuple[TrainingSample, TrainingSample],
    dynamics: Dynamics,
    is_gaussian: bool,
) -> Callable[[Trainer], LearnedBridge]:
    """Check the method's own options, and return the function that trains it."""
    if method == "mixture":
        size = _get_or_default(options["num_components"], choose_component_count(*samples))
        size = arguments.validate_count(size, "num_components", maximum=MAX_COMPONENTS)
        return lambda trainer: fit_mixture_bridge(trainer, samples, dynamics, size)
    network = make_network(rng, options["network"], dynamics.layout.dim, options["width"])
    if method == "flow":
        path, pairs = check_flow_options(options["path"], options["pairs"], samples, is_gaussian)
        return lambda trainer: fit_flow(
            trainer, samples, dynamics, network, path, pairs, is_gaussian
        )
    num_rounds = _get_or_default(options["num_rounds"], METHODS[method].num_rounds)
    counts = arguments.validate_count(num_rounds, "num_rounds"), options["num_steps"]
    inputs = (samples, dynamics, network, *counts)
    return lambda trainer: AlternatingTrainer(trainer, *inputs).run(method)


def _get_or_default[Value](value: Value | None, default: Value) -> Value:
    return default if value is None else value


def _get_method_config(method: str, options: dict[str, Any]) -> MethodConfig:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}; got {method!r}")
    for name, value in options.items():
        if value is not None and name not in METHODS[method].options:
            accepting = [other for other, config in METHODS.items() if name in config.options]
            raise ValueError(
                f"{name}={value!r:.60} does not apply to method={method!r}, only to {accepting}"
            )
    return METHODS[method]
