import jax
import jax.numpy as jnp
import numpy as np
from checks import SIGMAS
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from numpyro_sb.numerics.noise import Noise, derive_seed

COUNT = 100_000
words = st.integers(0, 2**32 - 1)


@jax.jit
def draw_adjacent_streams(seed):
    """Normals from streams that differ in one respect each."""
    noise = Noise(derive_seed(seed, 0))
    others = (
        noise.advance(),
        Noise(derive_seed(seed, 1)),
        Noise(derive_seed(seed + np.uint32([0, 1]), 0)),
    )
    return jnp.stack(
        [noise.draw_normal(1, (COUNT,)), *(n.draw_normal(0, (COUNT,)) for n in (noise, *others))]
    )


@given(words, words)
def test_streams_are_normal_and_independent(high, low):
    z = np.asarray(draw_adjacent_streams(np.uint32([high, low])), float)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-5
    series = np.vstack([z, np.roll(z[:1], 1), np.roll(z[:1], 64)])
    for power in (1, 2):
        correlation = np.corrcoef(series**power)[np.triu_indices(len(series), 1)]
        assert np.abs(correlation).max() * np.sqrt(COUNT) < SIGMAS


def test_the_far_tails_have_their_mass():
    z = np.concatenate(
        [np.ravel(draw_adjacent_streams(np.uint32([0, seed]))) for seed in range(20)]
    )
    expected = 2 * stats.norm.sf(4) * z.size
    assert abs(np.sum(np.abs(z) > 4) - expected) < SIGMAS * np.sqrt(expected)
