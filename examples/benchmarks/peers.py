"""Samplers behind one interface: warm up, then draw for as long as the benchmark asks.

Each takes a flat log density and starts in the bulk of the posterior, and returns a function that
gives the next draws, as (chain, draw, coordinate), and the seconds that they took.
"""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS

Draw = Callable[[], tuple[np.ndarray, float]]
KEY, NUM_WARMUP, NUM_CHAINS = jax.random.key(0), 500, 32


def compile_steps(step: Callable, state: object, position: Callable, count: int = 250) -> Draw:
    """``count`` steps at a time, in a loop that is compiled before it is timed."""

    def run_steps(key: jax.Array, state: object) -> tuple:
        def take_step(state: object, key: jax.Array) -> tuple:
            state = step(key, state)
            return state, jnp.atleast_2d(position(state))

        key, own = jax.random.split(key)
        state, draws = jax.lax.scan(take_step, state, jax.random.split(own, count))
        return (key, state), draws

    carry, compiled = (KEY, state), jax.jit(run_steps).lower(KEY, state).compile()

    def draw() -> tuple[np.ndarray, float]:
        nonlocal carry
        start_time = time.perf_counter()
        carry, draws = jax.block_until_ready(compiled(*carry))
        seconds = time.perf_counter() - start_time
        return np.asarray(draws).swapaxes(0, 1), seconds

    return draw


def wrap_blackjax(algorithm: object, state: object, *, is_vectorized: bool = False) -> Draw:
    def step(key: jax.Array, state: object) -> object:
        if is_vectorized:
            return jax.vmap(algorithm.step)(jax.random.split(key, NUM_CHAINS), state)[0]
        return algorithm.step(key, state)[0]

    return compile_steps(step, state, lambda state: state.position, 50 if is_vectorized else 250)


def prepare_numpyro_nuts(log_density: Callable, starts: jax.Array, *, dense: bool = False) -> Draw:
    kernel = NUTS(potential_fn=lambda x: -log_density(x), dense_mass=dense)
    state = jax.jit(lambda start: kernel.init(KEY, NUM_WARMUP, start))(starts[0])
    draw = compile_steps(
        lambda _, state: kernel.sample(state, (), {}), state, lambda state: state.z
    )
    for _ in range(NUM_WARMUP // 250):
        draw()
    return draw


def prepare_low_rank_nuts(log_density: Callable, starts: jax.Array) -> Draw:
    import blackjax

    adaptation = blackjax.window_adaptation_low_rank(blackjax.nuts, log_density)
    parameters = jax.jit(lambda start: adaptation.run(KEY, start, NUM_WARMUP)[0].parameters)(
        starts[0]
    )
    nuts = blackjax.nuts(log_density, **parameters)
    # Adaptation ends on its estimate of the mean, which may lie in a funnel's small-scale region.
    return wrap_blackjax(nuts, jax.jit(nuts.init)(starts[1]))


def prepare_chees(log_density: Callable, starts: jax.Array) -> Draw:
    import blackjax
    import optax

    adaptation = blackjax.chees_adaptation(
        log_density, NUM_CHAINS, max_leapfrog_steps=128, mass_matrix_estimation="diagonal"
    )
    step_size = 0.1 * float(starts.std(0).min())
    state, parameters = adaptation.run(
        KEY,
        starts[:NUM_CHAINS],
        step_size,
        optax.adam(0.1),
        NUM_WARMUP // 2,
        max_sampling_steps=2**20,
    )[0]
    return wrap_blackjax(blackjax.dynamic_hmc(log_density, **parameters), state, is_vectorized=True)


def prepare_adjusted_mclmc(log_density: Callable, starts: jax.Array) -> Draw:
    import blackjax
    from blackjax.mcmc import adjusted_mclmc_dynamic as mclmc

    # Its tuning starts from unit scales, so it is given those of the posterior.
    centre, scale = starts.mean(0), starts.std(0)
    standardised = lambda u: log_density(centre + scale * u)  # noqa: E731
    lengths = mclmc.make_random_trajectory_length_fn(True)

    @jax.jit
    def tune(start: jax.Array) -> tuple:
        state = mclmc.init(start, standardised, KEY)
        kernel = mclmc.build_kernel(lengths)
        return blackjax.adjusted_mclmc_find_L_and_step_size(
            kernel, standardised, 20 * NUM_WARMUP, state, KEY, 0.9
        )[:2]

    state, tuned = tune((starts[0] - centre) / scale)
    algorithm = blackjax.adjusted_mclmc_dynamic(
        standardised,
        tuned.step_size,
        inverse_mass_matrix=tuned.inverse_mass_matrix,
        integration_steps_fn=lengths,
        integration_steps_params=(tuned.L / tuned.step_size,),
    )
    return wrap_blackjax(algorithm, state)


def prepare_nutpie(log_density: Callable, starts: jax.Array, count: int = 1000) -> Draw:
    """With its low-rank metric. It calls JAX once per gradient, and cannot be continued."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    dim, compute_gradient = starts.shape[1], jax.jit(jax.value_and_grad(log_density))
    timestamps: list[float] = []

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compute_gradient(x)
        return float(value), np.array(gradient, float)

    def record(x: np.ndarray) -> dict[str, np.ndarray]:
        timestamps.append(time.perf_counter())
        return {"x": np.array(x)}

    model = from_pyfunc(
        dim,
        lambda: value_and_gradient,
        lambda *_: record,
        [np.dtype(float)],
        [(dim,)],
        ["x"],
        make_initial_point_fn=lambda _: np.array(starts[0], float),
    )

    def draw() -> tuple[np.ndarray, float]:
        options = {"draws": count, "tune": NUM_WARMUP, "chains": 1, "seed": len(timestamps)}
        options["adaptation"] = "low_rank"
        trace = nutpie.sample(model, progress_bar=False, **options)
        return trace.posterior["x"].values, timestamps[-1] - timestamps[-1 - count]

    return draw


PEERS = {
    "NUTS": prepare_numpyro_nuts,
    "dense NUTS": partial(prepare_numpyro_nuts, dense=True),
    "low-rank NUTS": prepare_low_rank_nuts,
    "ChEES": prepare_chees,
    "MCLMC": prepare_adjusted_mclmc,
    "nutpie": prepare_nutpie,
}
