"""The transport's inverse, determinant and gradient agree with automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
from checks import make_random_transport
from hypothesis import given
from hypothesis import strategies as st

from numpyro_sb.adaptation.reference import invert_transport
from numpyro_sb.mcmc.transport import Series

DIM = 5


@jax.jit
def differentiate(transport, latent):
    def compute_log_density(latent):
        image = transport.apply(latent)
        return jnp.sin(image.position).sum() + image.log_det.sum()

    image, jacobian = (
        transport.apply(latent),
        jax.jacobian(lambda z: transport.apply(z[:, None]).position[:, 0])(latent[:, 0]),
    )
    return (
        jax.grad(compute_log_density)(latent),
        transport.pull_back(latent, image, jnp.cos(image.position)),
        jacobian,
    )


@given(st.integers(0, 2**32 - 1), st.floats(0.1, 3.0), st.booleans())
def test_numpy_and_jax_agree_with_automatic_differentiation(seed, spread, uses_series):
    rng = np.random.default_rng(seed)
    transport, latent = make_random_transport(rng, DIM), rng.normal(0, spread, (DIM, 3))
    if uses_series:
        conditional = transport.conditional._replace(
            uses_matrix=np.int32(0),
            matrix_log_det=0.0,
            uses_series=np.int32(1),
            series=Series(1, 4),
        )
        transport = transport._replace(conditional=conditional)
    image, (expected, on_device, jacobian) = (
        transport.apply(latent),
        differentiate(transport, latent),
    )
    for actual in on_device, transport.pull_back(latent, image, np.cos(image.position)):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(image.log_det[0], np.linalg.slogdet(jacobian)[1], atol=1e-8)
    np.testing.assert_allclose(invert_transport(transport, image.position), latent, atol=1e-5)
