import jax
import pytest
from numpyro.infer import MCMC
from workflow.conjugate import DESIGN, Y, regression, run_nuts

import numpyro_sb as sb


@pytest.fixture(scope="session")
def line():
    mcmc = MCMC(
        sb.SchrodingerFollmer(regression),
        num_warmup=500,
        num_samples=1000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), DESIGN, Y, extra_fields=("potential_energy",))
    return mcmc


@pytest.fixture(scope="session")
def level():
    """A run of NUTS on the same data, without the slope. Its design has the same shape."""
    return run_nuts(regression, DESIGN * [0, 1], Y)
