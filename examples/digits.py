"""New 8 × 8 digits, from a flow trained on the 1,797 that come with scikit-learn.

The pixels go in as they are: integers from 0 to 16, some of them always 0. A fifth of the images
are held out, to tell new digits from copies: a copy would lie nearer to the training images than a
held-out one does.

`learn` warns that its continuous draws miss the many pixels at 0, and cross that bound. They are
clipped here, because `support=` gives noisier digits on so few images.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from numpyro_sb import bridges


def tile_images(images, columns=10):
    """The images side by side, with a blank line between them."""
    tiles = np.pad(images, ((0, 0), (1, 1), (1, 1))).reshape(-1, columns, 10, 10)
    return tiles.swapaxes(1, 2).reshape(-1, 10 * columns)


def main(quick, output):
    digits, rng = load_digits(), np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(digits.images)), [len(digits.images) // 5])
    images = digits.images[training]
    train_key, draw_key = jax.random.split(jax.random.key(0))
    options = {"num_updates": 50, "width": 32} if quick else {"num_updates": 4000}
    flow = bridges.learn(train_key, None, images, method="flow", **options)
    drawn = np.asarray(flow.sample(draw_key, 4096)).clip(0, 16)

    pixels = digits.data[training]
    gaussian_draws = rng.multivariate_normal(pixels.mean(axis=0), np.cov(pixels.T), 1000)
    groups = {
        "held out": digits.images[held_out],
        "flow": drawn,
        "Gaussian": gaussian_draws.clip(0, 16).reshape(-1, 8, 8),
    }
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for panel, (name, group) in zip(figure.subplots(1, 3), groups.items(), strict=True):
        distances = cdist(group.reshape(-1, 64), pixels)
        fractions = np.bincount(digits.target[training][distances.argmin(axis=1)]) / len(group)
        print(f"{name:9} median distance to the nearest training image", end=" ")
        print(f"{np.median(distances.min(axis=1)):.1f};", end=" ")
        print(f"each digit is {fractions.min():.0%} to {fractions.max():.0%} of those")
        panel.imshow(
            tile_images(group[:80]), cmap="gray_r", vmin=0, vmax=16, interpolation="nearest"
        )
        panel.set(title=name.capitalize(), xticks=[], yticks=[])
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "digits.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a brief training of a small network")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for the figure")
    main(**vars(parser.parse_args()))
