"""A first run on a 10 ms likelihood, with no pool and with one and two worker processes."""

import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import numpyro_sb as sb

CALL_SECONDS = 0.01


def compute_log_likelihood(x: np.ndarray) -> float:
    deadline = time.thread_time() + CALL_SECONDS
    while time.thread_time() < deadline:
        pass
    return -2 * np.sum((x - 1) ** 2)


def measure_run(pool: ProcessPoolExecutor | None) -> tuple[float, int]:
    log_likelihood = sb.wrap_external(compute_log_likelihood, pool=pool)

    def model() -> None:
        numpyro.factor("data", log_likelihood(numpyro.sample("x", dist.Normal(0, 3).expand([4]))))

    start_time = time.perf_counter()
    mcmc = MCMC(sb.SchrodingerFollmer(model), num_warmup=1000, num_samples=1000)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())
    return time.perf_counter() - start_time, log_likelihood.call_count


def main() -> None:
    seconds, call_count = measure_run(None)
    overhead = 1 - call_count * CALL_SECONDS / seconds
    print(f"no pool: {seconds:.1f} s for {call_count:,} calls, {overhead:.0%} outside them")
    for worker_count in 1, 2:
        with ProcessPoolExecutor(worker_count) as pool:
            seconds, call_count = measure_run(pool)
        print(f"{worker_count} worker(s): {seconds:.1f} s for {call_count:,} calls")


if __name__ == "__main__":
    main()
