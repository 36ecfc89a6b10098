import json
import os
import pickle
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from numpyro_sb import bridges
from numpyro_sb.bridges.learned.network import Network

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(2)
RNG = np.random.default_rng(2)
SOURCE, TARGET = RNG.normal(size=(2000, 2)), RNG.normal([3, 30], [1, 4], (3000, 2))
SAVED_DIRECTORY = Path(__file__).parent / "saved"


def learn(source=SOURCE, target=TARGET, **options):
    return bridges.learn(KEY, source, target, **{"progress_bar": False} | options)


def fit_gaussian(source=SOURCE, target=TARGET, **options):
    return learn(source, target, num_components=1, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("saved") / "bridge.zip"
    fit_gaussian().save(file)
    return file


@pytest.mark.parametrize("form", [np.ndarray.tolist, jnp.asarray, np.float32, np.int64])
def test_takes_lists_integers_and_either_precision(form):
    source, target = np.round(10 * SOURCE), np.round(10 * TARGET)
    actual, plain = fit_gaussian(form(source), form(target)), fit_gaussian(source, target)
    np.testing.assert_array_equal(actual.target_mean, plain.target_mean)
    assert actual.transport(KEY, form(source)).dtype == np.float64


def test_data_frames_are_matched_by_column_after_loading(tmp_path):
    source, target = (pd.DataFrame(points, columns=["a", 7]) for points in (SOURCE, TARGET))
    fit_gaussian(source, target[[7, "a"]]).save(tmp_path / "frame")
    actual = bridges.load(tmp_path / "frame").transport(KEY, source[[7, "a"]])
    np.testing.assert_allclose(actual, fit_gaussian().transport(KEY, SOURCE))


def test_dicts_of_draws_weights_and_a_varying_sigma():
    source, target = ({"b": points[:, 1:], "a": points[:, 0]} for points in (SOURCE, TARGET))
    weights = np.exp(TARGET[:, 0] / 2)  # It tilts the mean from 3 to 3.5.
    bridge = fit_gaussian(source, target, target_weights=weights, sigma=lambda t: 1 + t)
    exact = bridges.gaussian([0, 0], 1.0, [3.5, 30], [1, 16], sigma=lambda t: 1 + t)
    drift = jax.jit(lambda b: b.reverse().drift({"a": 2.0, "b": [20.0]}, 0.3))(bridge)
    expected = exact.reverse().drift([2.0, 20.0], 0.3)
    np.testing.assert_allclose([drift["a"], drift["b"][0]], expected, rtol=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sb"}, "method must be one of"),
        ({"source": SOURCE[:5]}, "source has 5 points"),
        ({"target": TARGET[:, :1]}, "dimensions do not match"),
        ({"target": np.r_[TARGET, [[np.nan, 0]]]}, "target must be finite"),
        ({"target": []}, "target is empty"),
        ({"sigma": 0}, "sigma must be finite and positive"),
        ({"source": None, "source_weights": [1]}, "need a source"),
        ({"num_updates": 0}, "num_updates must be an integer from 1"),
        ({"num_components": 2.5}, "num_components must be an integer from 1"),
        ({"num_components": 5000}, "num_components must be an integer from 1 to 1,024"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"reference": lambda x, t: x}, r"only to \['dsb', 'fbsde'\]"),
        ({"method": "dsb", "reference": 1.0}, "reference must be None"),
        ({"method": "dsb", "reference": lambda x, t: x[0]}, "the reference's drift has shape"),
        ({"method": "dsb", "num_steps": 1}, "num_steps must be an integer from 2"),
        ({"method": "dsbm", "network": jnp.sin}, "network must be an Equinox module"),
        ({"method": "dsbm", "network": eqx.Partial(jnp.polyval, np.ones(2))}, "must map a point"),
        ({"method": "flow", "path": "vp"}, "needs a Gaussian source"),
        ({"method": "flow", "path": "cosine"}, "path must be one of"),
        ({"method": "flow", "path": ["ot"]}, "path must be one of"),
        ({"method": "flow", "pairs": "exact"}, "pairs must be"),
        ({"method": "flow", "source": SOURCE * [1, 0]}, "coordinate 1 is constant"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learn(**options)


def test_bad_keys_tracers_and_diffusions_are_refused():
    with pytest.raises(TypeError, match="key must be one JAX random key"):
        bridges.learn(0, SOURCE, TARGET)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(learn)(SOURCE)
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.vmap(lambda sigma: learn(sigma=sigma))(jnp.ones(2))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.vmap(lambda end: bridges.learn_conditioned(KEY, 0.0, end))(jnp.ones(2))
    with pytest.raises(ValueError, match="must return a number, or shape"):
        bridges.learn_conditioned(KEY, [0, 0], [1, 1], diffusion=lambda x, t: jnp.ones(3))
    with pytest.raises(ValueError, match="give every coordinate noise"):
        bridges.learn_conditioned(KEY, [0, 0], [1, 1], diffusion=lambda x, t: x * jnp.arange(2))


@pytest.mark.parametrize(("name", "method"), [("optax", "mixture"), ("diffrax", "flow")])
def test_a_missing_library_names_the_extra(name, method, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"numpyro-sb\[learn\]"):
        learn(method=method)


@pytest.mark.parametrize("kind", ["mixture", "neural", "flow"])
def test_version_1_files_still_open_and_can_be_saved_again(kind, tmp_path):
    """The files and their drifts are never to be remade: they stand for those that users hold."""
    code = {"reference": lambda x, t: -x} if kind == "neural" else {}
    bridge = bridges.load(SAVED_DIRECTORY / f"{kind}-v1.zip", **code)
    bridge.save(tmp_path / "again")
    with (
        zipfile.ZipFile(SAVED_DIRECTORY / f"{kind}-v1.zip") as old,
        zipfile.ZipFile(tmp_path / "again") as new,
    ):
        assert old.namelist() == new.namelist()
        for name in old.namelist()[1:]:
            np.testing.assert_array_equal(np.load(old.open(name)), np.load(new.open(name)))
    expected = json.loads((SAVED_DIRECTORY / "drifts.json").read_text())[kind]
    for copy in (bridge, bridges.load(tmp_path / "again", **code)):
        actual = [one.drift([0.3, -0.2], 0.4) for one in (copy, copy.reverse())]
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_code_must_be_passed_again_exactly_when_it_was_used(saved):
    with pytest.raises(ValueError, match="custom reference.*pass reference="):
        bridges.load(SAVED_DIRECTORY / "neural-v1.zip")
    with pytest.raises(ValueError, match="saved without a custom reference"):
        bridges.load(saved, reference=lambda x, t: x)


def test_damaged_bytes_are_refused_or_harmless(saved, tmp_path):
    content, file = saved.read_bytes(), tmp_path / "damaged"
    whole, refusals = jax.tree.leaves(bridges.load(saved)), []
    for index in range(0, len(content), 61):
        file.write_bytes(content[:index])
        with pytest.raises(ValueError, match="is damaged"):
            bridges.load(file)
        file.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            np.testing.assert_equal(*jax.device_get((jax.tree.leaves(bridges.load(file)), whole)))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > len(content) / 61 / 2
    assert all("is damaged" in message for message in refusals)


def rewrite_entry(saved, file, name, content):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(file, "w") as new:
        for entry in old.namelist():
            new.writestr(entry, content(old.read(entry)) if entry == name else old.read(entry))
    return file


def test_a_newer_file_asks_for_an_upgrade(saved, tmp_path):
    def raise_version(text):
        return json.dumps(json.loads(text) | {"version": 3})

    with pytest.raises(ValueError, match="format version 3.*upgrade"):
        bridges.load(rewrite_entry(saved, tmp_path / "newer", "header.json", raise_version))


def test_entries_that_could_exceed_the_file_are_refused_unread(saved, tmp_path):
    file = tmp_path / "bridge.zip"
    for compression, message in [
        (zipfile.ZIP_DEFLATED, "'extra.npy' is compressed"),
        (zipfile.ZIP_LZMA, "'extra.npy' is compressed"),
        (zipfile.ZIP_STORED, r"unexpected entries \['extra.npy'\]"),
    ]:
        file.write_bytes(saved.read_bytes())
        with zipfile.ZipFile(file, "a", compression) as archive:
            archive.writestr("extra.npy", bytes(10**5))
        with pytest.raises(ValueError, match=message):
            bridges.load(file)

    def enlarge_shape(content):
        return content.replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }")

    with pytest.raises(ValueError, match=r"declares shape \(2000000000000,\)"):
        bridges.load(rewrite_entry(saved, file, "source_mean.npy", enlarge_shape))


class LinearNetwork(eqx.Module):
    weight: jax.Array
    key: jax.Array
    activation: object = jnp.tanh

    def __call__(self, x, t):
        return self.activation(self.weight @ x + jax.random.key_data(self.key) / 2.0**32)


def test_custom_network_with_bfloat16_and_a_key_is_restored_exactly(tmp_path):
    trained = LinearNetwork(jnp.array([[0.3, 0.1], [-0.2, 0.4]], jnp.bfloat16), KEY)
    template = LinearNetwork(np.zeros((2, 2), jnp.bfloat16), jax.random.key(0))
    bridge = bridges.load(SAVED_DIRECTORY / "flow-v1.zip")
    replace(bridge, network=Network.from_module(trained)).save(file := tmp_path / "bridge.zip")
    assert eqx.tree_equal(bridges.load(file, network=template).network.module, trained)
    with pytest.raises(ValueError, match="pass network="):
        bridges.load(file)
    with pytest.raises(ValueError, match="another network"):
        bridges.load(file, network=replace(template, activation=jnp.cos))


def test_a_pickle_is_not_run(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = rewrite_entry(
        saved, tmp_path / "file", "source_mean.npy", lambda _: pickle.dumps(Marker())
    )
    with pytest.raises(ValueError, match="is damaged"):
        bridges.load(file)
    assert not (tmp_path / "ran").exists()


def test_a_missing_directory_is_reported_by_the_path_that_was_given(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.bridge\.zip'"):
        bridges.load(saved).save(tmp_path / "missing" / "bridge.zip")


def test_a_failed_save_leaves_the_old_file_whole(saved, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    (file := tmp_path / "bridge.zip").write_bytes(b"the old file")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        bridges.load(saved).save(file)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == b"the old file"
