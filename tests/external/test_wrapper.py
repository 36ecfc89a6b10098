"""The wrapper and its checkpoint file, without the sampler."""

import multiprocessing.pool
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numpyro_sb as sb
from numpyro_sb.external.calls import Signature
from numpyro_sb.external.checkpoint import Checkpoint
from numpyro_sb.external.host_function import HostFunction, Purpose
from numpyro_sb.external.prior import compute_internal_terms

POINTS = np.arange(12.0).reshape(4, 3) / 7


def compute_square(x):
    assert type(x) is np.ndarray
    assert x.dtype == np.float64
    return np.sum(x**2, -1)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("make_pool", [ThreadPoolExecutor, multiprocessing.pool.ThreadPool])
def test_every_way_of_calling_gives_the_same_values(vectorized, make_pool, float32):
    with make_pool(3) as pool:
        function = sb.wrap_external(compute_square, vectorized=vectorized, pool=pool)
        for call in jax.vmap(function), jax.jit(jax.vmap(function)):
            np.testing.assert_allclose(call(POINTS), compute_square(POINTS), 1e-6)
        assert function(np.arange(3)) == 5
        assert function.call_count == 9


def test_a_supplied_gradient_of_several_arguments_is_the_one_that_jax_sees():
    def compute(position, scale):
        value = scale * position["a"] @ position["a"]
        return value, ({"a": 2 * scale * position["a"]}, value / scale)

    function, arguments = sb.wrap_external(compute, returns_gradient=True), ({"a": POINTS[1]}, 3.0)
    expected = jax.grad(lambda *inputs: compute(*inputs)[0], (0, 1))(*arguments)
    jax.tree.map(np.testing.assert_allclose, jax.grad(function, (0, 1))(*arguments), expected)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x, {}, "must be one real number"),
        (lambda x: None, {}, "must be one real number"),
        (lambda x: 1.0, {"vectorized": True}, r"an array of shape \(2,\)"),
        (lambda x: 1.0, {"returns_gradient": True}, r"must return \(value, gradient\)"),
        (lambda x: (1.0, x[:2]), {"returns_gradient": True}, r"gradient has shapes \[\(2,\)\]"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(fn, options, message):
    with pytest.raises(ValueError, match=message):
        jax.vmap(sb.wrap_external(fn, **options))(POINTS[:2])


def test_invalid_uses_are_named():
    with pytest.raises(TypeError, match="`fn` must be callable"):
        sb.wrap_external(3)
    with pytest.raises(TypeError, match="`pool` must have a `map`"):
        sb.wrap_external(compute_square, pool=4)
    with pytest.raises(TypeError, match="returns_gradient=True"):
        jax.grad(sb.wrap_external(compute_square))(POINTS[0])


def test_a_vectorized_failure_names_the_one_point():
    def compute(x):
        if (x == POINTS[2, 0]).any():
            raise KeyError("solver")
        return x[:, 0]

    with pytest.raises(KeyError) as caught:
        jax.vmap(sb.wrap_external(compute, vectorized=True))(POINTS)
    note = caught.value.__notes__[0]
    assert str(POINTS[2, 0]) in note
    assert str(POINTS[3, 0]) not in note


def test_the_prior_is_every_term_that_needs_no_call():
    function = sb.wrap_external(compute_square)

    def compute_log_density(x):
        value = jnp.where(x[0] > 0, 2 * function(x), -jnp.inf)
        return value - jax.jit(lambda: x[1] + (x[2] - function(x)) ** 2)()

    jaxpr = jax.make_jaxpr(compute_log_density)(POINTS[0])
    assert compute_internal_terms(jaxpr, POINTS[1]) == -POINTS[1, 1]
    assert compute_internal_terms(jaxpr, -POINTS[1]) == -np.inf
    assert function.call_count == 0


def test_a_wrapper_is_pickled_without_its_pool():
    with ThreadPoolExecutor(1) as pool:
        copy = pickle.loads(pickle.dumps(sb.wrap_external(compute_square, pool=pool)))
    assert copy(POINTS[1]) == compute_square(POINTS[1])


def write_checkpoint(path):
    checkpoint = Checkpoint(path)
    assert not list(checkpoint.read_records())
    for row in POINTS:
        checkpoint.append_record(row, row[:1])
    return path.read_bytes()


@given(size=st.integers(0, 20 + 4 * 44))
def test_a_write_that_stops_anywhere_leaves_the_earlier_records_whole(size, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "calls"
    contents = write_checkpoint(path)
    path.write_bytes(contents[:size])
    checkpoint = Checkpoint(path)
    count = len(list(checkpoint.read_records()))
    assert count == max(size - 20, 0) // 44
    for row in POINTS[count:]:
        checkpoint.append_record(row, row[:1])
    assert path.read_bytes() == contents


def test_version_1_of_the_format_is_read(tmp_path):
    record = "01000000 01000000 0000000000000040 0000000000001040 87c40fa5"
    (tmp_path / "calls").write_bytes(b"numpyro_sb calls\1\0\0\0" + bytes.fromhex(record))
    assert list(Checkpoint(tmp_path / "calls").read_records()) == [(2.0, 4.0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda contents: b"a,b\n1,2\n", "is not a checkpoint"),
        (lambda contents: contents[:16] + struct.pack("<I", 2) + contents[20:], "version 2"),
        (lambda contents: contents[:80] + b"x" + contents[81:], "corrupt at byte 64"),
    ],
)
def test_another_file_is_refused_and_left_as_it_is(change, message, tmp_path):
    path = tmp_path / "calls"
    path.write_bytes(contents := change(write_checkpoint(path)))
    with pytest.raises(ValueError, match=message):
        sb.wrap_external(compute_square, checkpoint=path)
    assert path.read_bytes() == contents


def test_two_wrappers_of_one_checkpoint_keep_each_others_records(tmp_path):
    checkpoints = [Checkpoint(tmp_path / "calls") for _ in range(2)]
    assert not any(list(each.read_records()) for each in checkpoints)
    for index, row in enumerate(POINTS):
        checkpoints[index % 2].append_record(row, row[:1])
    np.testing.assert_array_equal([x for x, _ in checkpoints[0].read_records()], POINTS)


def test_a_stored_result_serves_only_its_own_point_and_arguments():
    function = HostFunction(lambda x: x["a"] if "a" in x else -x["b"], False, False, None, None)
    first, second = (Signature(jax.tree.structure(({name: 0},)), ((),)) for name in "ab")
    point = np.array([1000.123456789])
    assert function.evaluate(point, first, Purpose.DENSITY) == point
    assert function.evaluate(point.astype(np.float32), first, Purpose.POSTPROCESSING) == point
    assert function.call_count == 1
    assert function.evaluate(point + 0.05, first, Purpose.POSTPROCESSING) == point + 0.05
    assert function.evaluate(point, second, Purpose.DENSITY) == -point
    # Postprocessing stores nothing, so a function that only it calls is never stale.
    function.fn = lambda _: 0.0
    assert function.evaluate(point + 0.05, first, Purpose.POSTPROCESSING) == 0
