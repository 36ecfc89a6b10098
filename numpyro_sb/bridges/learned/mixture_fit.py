"""Training a Gaussian-mixture potential.

In canonical coordinates the coupling is source(u) · v(w) exp(u · κ w) / c(u), and its KL from the
true one is E log c(u) − E log v(w) plus a constant. With v a mixture, c is in closed form.
"""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_sb.bridges.learned.base import make_unmeasured_errors
from numpyro_sb.bridges.learned.batches import Dataset, Example, make_table
from numpyro_sb.bridges.learned.data import CanonicalBasis, TrainingSample, compute_principal_axes
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.mixture import MixtureBridge, MixturePotential
from numpyro_sb.bridges.learned.training import Trainer
from numpyro_sb.numerics.batching import map_points, matmul
from numpyro_sb.numerics.float64_derivatives import split_floats
from numpyro_sb.processes.drifts import SpectralMixture

INITIAL_KAPPA = 3.0  # A sharper kernel is approached gradually, or components would lose all mass.
ANNEALING_FRACTION = 0.6
SCALE_GROUP_RATIO = 300.0
NUM_COPIES = 6
LEARNING_RATE = 2e-2
VALIDATION_SIZE = 4096
MAX_COMPONENTS = 1024
MAX_LOGIT_ROUNDING = 1e-2  # Above this, training and evaluation switch to float64.


class Clusters(NamedTuple):
    """The fixed part of the potential: a diagonal mixture near the target, and the problem."""

    log_masses: Array
    centres: Array
    variances: Array
    kappa: Array
    penalty_weight: Array


class MixtureParameters(NamedTuple):
    """The trained part, in units that suit one learning rate whatever κ is."""

    log_scales: Array
    shifts: Array
    root_entries: Array
    copy_logits: Array  # (component, copy): how the copies divide their component's mass


class CanonicalPotential(NamedTuple):
    """v(w) = Σ exp(log_scaleₖ − |rootₖ (w − meanₖ)|² / 2 − linear_termₖ · w); triangular roots."""

    log_scales: Array
    means: Array
    roots: Array
    linear_terms: Array
    kappa: Array

    def compute_loss(self, u: Array, w: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(len(u)), self.roots.shape)
        inverses = solve_triangular(self.roots, identity, lower=True, trans="T")
        log_volumes = -jnp.sum(jnp.log(jnp.diagonal(self.roots, axis1=1, axis2=2)), axis=1)

        def sum_squares(matrices: Array, point: Array, centres: Array) -> Array:
            # Applied to the point and the centres apart, a batch is one large matrix product.
            transformed = matmul(point, matrices.reshape(-1, len(point)).T).reshape(centres.shape)
            return jnp.sum(
                (transformed - jnp.sum(matrices * centres[:, None], axis=2)) ** 2, axis=1
            )

        tilt = self.kappa * u
        log_v = -sum_squares(self.roots, w, self.means) / 2 - matmul(self.linear_terms, w)
        log_c = sum_squares(inverses, tilt, self.linear_terms) / 2 + matmul(self.means, tilt)
        log_c += log_volumes - jnp.sum(self.linear_terms * self.means, axis=1)
        return jax.nn.logsumexp(self.log_scales + log_c) - jax.nn.logsumexp(self.log_scales + log_v)


def choose_component_count(source: TrainingSample, target: TrainingSample) -> int:
    """As many components as the smaller sample can support, and fewer in many dimensions."""
    dim = len(source.mean)
    return int(
        np.clip(min(source.size, target.size) // (2 * dim + 20), 2, np.clip(512 // dim, 16, 64))
    )


def fit_mixture_bridge(
    trainer: Trainer, samples: tuple[TrainingSample, TrainingSample], dynamics: Dynamics, size: int
) -> MixtureBridge:
    """A potential for each direction."""
    source, target = samples
    forward = fit_mixture(trainer, source, target, dynamics.variance, size, "forward")
    backward = fit_mixture(trainer, target, source, dynamics.variance, size, "backward")
    means: tuple[Array, Array] = put_on_device((source.mean, target.mean))
    errors = make_unmeasured_errors()
    return MixtureBridge(
        dynamics.brownian_motion, dynamics.layout, *errors, *means, forward, backward
    )


def fit_mixture(
    trainer: Trainer,
    source: TrainingSample,
    target: TrainingSample,
    variance: float,
    size: int,
    stage: str,
) -> MixturePotential:
    """The potential in one direction. It is one Gaussian unless more have a lower held-out loss."""
    basis = CanonicalBasis.from_samples(source, target, variance)
    # The sharpest coordinate sets the size of the logits, and the most diffuse one their detail.
    rounding = np.finfo(np.float32).eps * (1 + basis.kappa[0]) / (1 + basis.kappa[-1])
    uses_float64 = bool(rounding > MAX_LOGIT_ROUNDING)
    samples = [
        source.transform(np.linalg.inv(basis.source_root)),
        target.transform(np.linalg.inv(basis.target_root)),
    ]
    with jax.enable_x64(uses_float64 or jax.config.jax_enable_x64):
        potential = (
            _train_potential(trainer, samples, basis.kappa, size, stage) if size > 1 else None
        )
    if potential is None:
        spectra, axes = compute_principal_axes(basis.conditional_root[None])
        arrays = put_on_device((np.zeros(1), np.zeros_like(spectra), spectra, axes))
        return MixturePotential._make((*arrays, None))
    mixture = _compute_end_distribution(potential, basis.target_root)
    leading, remainder = put_on_device(split_floats(mixture) if uses_float64 else (mixture, None))
    return MixturePotential._make((*leading, remainder))


def _train_potential(
    trainer: Trainer, samples: list[TrainingSample], kappa: np.ndarray, size: int, stage: str
) -> CanonicalPotential | None:
    """The potential in canonical coordinates, or `None` if the Gaussian bridge predicts as well."""
    rng, dim = trainer.rng, len(kappa)
    splits = [(sample, len(sample.weights) // 10) for sample in samples]
    penalty_weight = 1 / min(sample.size for sample in samples)
    training_target = samples[1].select(slice(splits[1][1], None))
    clusters = Clusters(
        *put_on_device((*_fit_clusters(rng, training_target, size), kappa, penalty_weight))
    )
    shapes = ((size,), (size, dim), (size, dim, dim), (size, 1))
    parameters = MixtureParameters(*put_on_device([np.zeros(shape) for shape in shapes]))
    # Coordinates of large κ determine the responsibilities, which change while they are trained.
    # Each group of smaller κ is therefore trained again, with the earlier groups fixed.
    scale_groups = np.floor(np.log((1 + kappa[0]) / (1 + kappa)) / np.log(SCALE_GROUP_RATIO))
    later_groups = np.unique(scale_groups)[1:]

    def make_dataset(omits_held_out: bool) -> Dataset:
        tables = []
        for sample, held_out_count in splits:
            is_used = np.arange(len(sample.weights)) >= (held_out_count if omits_held_out else 0)
            tables.append(make_table([sample.offsets], 0.0, sample.weights * is_used))
        return Dataset(tables)

    def run_stage(
        dataset: Dataset,
        scale_group: int,
        fraction: float,
        rate_factor: float,
        annealing: float = 1e-6,
    ) -> MixtureParameters:
        context = (clusters, *put_on_device((annealing, scale_groups >= scale_group)))
        options: Any = {"fraction": fraction, "stage": stage, "rate_factor": rate_factor}
        return trainer.fit(_compute_loss, parameters, context, dataset, **options)

    first_fraction, second_fraction = (0.3, 0.05) if later_groups.size else (0.4, 0.1)
    parameters = run_stage(make_dataset(True), 0, first_fraction, 1, ANNEALING_FRACTION)
    held_out = put_on_device([s.select(slice(n)).draw(rng, VALIDATION_SIZE) for s, n in splits])
    if _compare_with_gaussian(parameters, clusters, *held_out)[0] <= 0:
        return None
    dataset = make_dataset(False)
    parameters = run_stage(dataset, 0, second_fraction, 0.1)
    if later_groups.size:
        parameters, clusters = _subdivide_components(
            rng, parameters, clusters, samples[1], scale_groups > 0
        )
    for scale_group in later_groups:
        parameters = run_stage(dataset, scale_group, 0.15 / later_groups.size, 2)
    return jax.device_get(_compare_with_gaussian(parameters, clusters, *held_out)[1])


def _subdivide_components(
    rng: np.random.Generator,
    parameters: MixtureParameters,
    clusters: Clusters,
    end: TrainingSample,
    is_diffuse: np.ndarray,
) -> tuple[MixtureParameters, Clusters]:
    """Copies of each component that differ only in the `is_diffuse` coordinates.

    The sharp ones leave each start a single component, which could not follow the others' modes.
    """
    size, projection = len(parameters.log_scales), np.diag(1.0 * is_diffuse)
    copies = int(np.clip(MAX_COMPONENTS // size, 1, NUM_COPIES))
    parts = _fit_clusters(rng, end.transform(projection), copies)
    log_masses, centres, variances = (np.concatenate([part] * size) for part in parts)
    old, parameters = jax.tree.map(lambda x: np.repeat(x, copies, 0), (clusters[:3], parameters))
    fixed = (
        old[0],
        np.where(is_diffuse, centres, old[1]),
        np.where(is_diffuse, variances, old[2]),
    )
    kept = parameters._replace(
        shifts=parameters.shifts * ~is_diffuse,
        root_entries=parameters.root_entries * ~is_diffuse[:, None],
        copy_logits=log_masses.reshape(size, copies),
    )
    return put_on_device((kept, Clusters._make((*fixed, *clusters[3:]))))


def _build_potential(
    parameters: MixtureParameters, clusters: Clusters, kappa: Array
) -> CanonicalPotential:
    """With zero parameters, the Gaussian bridge's potential times the clusters over N(0, I)."""
    log_masses, centres, variances = clusters[:3]
    dim = len(kappa)
    curvature = (2 * kappa / (1 + jnp.hypot(1, 2 * kappa)) * kappa)[None]
    log_diagonal = jnp.diagonal(parameters.root_entries, axis1=1, axis2=2)
    triangular = jnp.eye(dim)[None] + jnp.tril(parameters.root_entries, -1) / dim**0.25
    # κ falls along the axes, so scaling rows keeps a sharp coordinate out of a diffuse one's row.
    roots = (jnp.exp(log_diagonal) * jnp.sqrt(curvature + 1 / variances))[:, :, None] * triangular
    means = centres + parameters.shifts
    log_scales = log_masses + jnp.sum(curvature * centres**2 - jnp.log(variances), axis=1) / 2
    log_scales += jnp.sum(log_diagonal, axis=1) + (1 + jnp.mean(curvature)) * parameters.log_scales
    log_scales += jax.nn.log_softmax(parameters.copy_logits).ravel()
    return CanonicalPotential(log_scales, means, roots, curvature * centres, kappa)


def _compute_loss(
    parameters: MixtureParameters,
    context: tuple[Clusters, Array, Array],
    example: Example,
    progress: Array,
) -> Array:
    clusters, annealing_fraction, is_free = context
    masks = MixtureParameters(is_free[0], is_free[None], is_free[None, :, None], is_free[-1])
    parameters = jax.tree.map(
        lambda m, c: jnp.where(m, c, jax.lax.stop_gradient(c)), masks, parameters
    )
    kappa_ratio = jnp.maximum(jnp.max(clusters.kappa) / INITIAL_KAPPA, 1)
    kappa = jnp.minimum(
        clusters.kappa, INITIAL_KAPPA * kappa_ratio ** jnp.minimum(progress / annealing_fraction, 1)
    )
    # The loss and its noise grow with κ, so the penalty on each row does too.
    penalty = jnp.sum((1 + kappa)[None, :, None] * parameters.root_entries**2)
    loss = _build_potential(parameters, clusters, kappa).compute_loss(*example.columns)
    return (loss + clusters.penalty_weight * penalty) / (1 + jnp.mean(kappa * is_free))


@jax.jit
def _compare_with_gaussian(
    parameters: MixtureParameters, clusters: Clusters, u: Array, w: Array
) -> tuple[Array, CanonicalPotential]:
    """How much lower the loss is than the Gaussian bridge's, and the potential."""
    potential = _build_potential(parameters, clusters, clusters.kappa)
    precision = (1 + jnp.hypot(1, 2 * clusters.kappa)) / 2

    def compute_gain(u: Array, w: Array) -> Array:
        squares = (clusters.kappa * u) ** 2 / precision + precision * w**2
        return jnp.sum(squares - jnp.log(precision)) / 2 - potential.compute_loss(u, w)

    return jnp.mean(map_points(compute_gain, u, w)), potential


def _compute_end_distribution(
    potential: CanonicalPotential, target_root: np.ndarray
) -> SpectralMixture:
    """v / c(0), in the units of the data and in float64 on the host."""
    log_scales, means, roots, linear_terms = (
        np.asarray(part, np.float64) for part in potential[:4]
    )
    inverses = np.linalg.inv(roots)
    whitened_terms = np.einsum("kij,ki->kj", inverses, linear_terms)
    logs = (
        log_scales
        + np.linalg.slogdet(inverses)[1]
        + np.sum(whitened_terms**2 / 2 - linear_terms * means, axis=1)
    )
    centres = (means - np.einsum("kij,kj->ki", inverses, whitened_terms)) @ target_root.T
    spectra, axes = compute_principal_axes(target_root @ inverses)
    return SpectralMixture._make((logs - np.logaddexp.reduce(logs), centres, spectra, axes))


def _fit_clusters(
    rng: np.random.Generator, sample: TrainingSample, size: int
) -> tuple[np.ndarray, ...]:
    """Log masses, centres and widened variances from k-means."""
    from scipy.cluster.vq import kmeans2

    points = sample.draw(rng, 4 * MAX_COMPONENTS)
    points += 1e-6 * rng.normal(size=points.shape)  # k-means++ needs `size` distinct points.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres, nearest = kmeans2(points, size, minit="++", rng=rng)
    members = np.eye(size)[nearest].T
    counts = members.sum(axis=1, keepdims=True) + 1e-3
    squares = (points - centres[nearest]) ** 2
    variances = members @ squares / counts + squares.mean(axis=0) / 2 + 1e-4
    return np.log(counts[:, 0] / len(points)), centres, variances
