"""Where the mode search starts its ascents."""

import numpy as np

from numpyro_sb.mcmc.component import MixtureComponent


def draw_start_points(
    rng: np.random.Generator,
    pool: np.ndarray,
    modes: list[MixtureComponent],
    site_sizes: tuple[int, ...],
    count: int,
) -> np.ndarray:
    """Starts like the pool's, and starts derived from the known modes, in equal shares by kind."""
    dim, columns = len(pool), np.arange(count)
    sites, noise = (
        np.repeat(np.arange(len(site_sizes)), site_sizes),
        rng.standard_normal((dim, count)),
    )
    first, second = (pool[:, rng.integers(pool.shape[1], size=count)] for _ in range(2))
    # Crossing two starts fills the pool's gaps, at whatever scale it has.
    crossed = first + (second - first) * rng.uniform(-0.3, 0.3, (dim, count))
    # A site's elements are often exchangeable, and then have modes at which they are all alike.
    alike = crossed[np.cumsum((0, *site_sizes))[sites]] + 0.01 * noise
    kinds = [crossed, crossed, alike]
    if modes:
        means = np.column_stack([mode.mean for mode in modes])
        owners = rng.integers(len(modes), size=count)
        centre, other = means[:, owners], means[:, rng.permutation(owners)]
        offset = np.empty_like(noise)
        for index in np.unique(owners):
            offset[:, owners == index] = modes[index].apply_root(noise[:, owners == index])
        site = rng.integers(len(site_sizes), size=count)
        is_in_site = sites[:, None] == site
        is_chosen = rng.random((dim, count)) < np.exp(rng.uniform(-np.log(dim + 1), 0, count))
        pair = np.cumsum((0, *site_sizes))[site] + rng.integers(
            np.take(site_sizes, site), size=(2, count)
        )
        swapped = centre.copy()
        swapped[pair, columns] = centre[pair[::-1], columns]
        # A symmetric mode swaps or negates coordinates, and a sparse one zeroes them.
        symmetric = np.where(
            rng.random(count) < 0.3,
            swapped,
            np.where(is_chosen, rng.choice([-1, 0], count), 1) * centre,
        )
        kinds += [
            centre + offset * np.exp(rng.uniform(np.log(2), np.log(100), count)),
            np.where(np.where(columns % 2, is_in_site, is_chosen), crossed, centre),
            symmetric + 1e-3 * offset,
        ]
        if len(modes) > 1:
            spread = means.std(1, keepdims=True) * np.exp(rng.uniform(-0.7, 1.0, count))
            kinds += [means.mean(1, keepdims=True) + spread * noise] * 2 + [
                np.where(is_chosen, other, centre)
            ]
    return np.choose(rng.integers(len(kinds), size=count), kinds)
