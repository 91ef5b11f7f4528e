"""A dataset becomes exact chunks for a ring of any geometry."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import PLAIN, RICH, oracle_of, rows, unroll_of

import stepstream
from probe import assert_same
from stepstream import ConfigError, open_dataset
from stepstream.datasets.read.prefill import prefill_chunks
from stepstream.runtime.jobs import job_of
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.spaces import Discrete
from stepstream_proto.spec import ArraySpec
from stepstream_proto.stacks import step_batch


def locator(folder, envs):
    """From the probe policy's extras, whose key is unique, to the (worker, lane, t) of the dataset's row."""
    table = rows(folder)
    places = dict(zip(table["extras.key"].to_pylist(), table["t"].to_pylist(), strict=True))
    assert len(places) == len(table)
    return lambda extras: (*np.divmod(extras["lane"], envs), np.vectorize(places.get)(extras["key"]))


def test_with_the_same_geometry_the_chunks_are_the_workers_own(plain):
    unroll = unroll_of(job_of(stepstream.load_config(PLAIN)), 1)
    chunks = list(prefill_chunks(str(plain), unroll.spec, [5, 5], 1))
    assert [chunk.seq for chunk in chunks] == [0, 1, 2, 3, 4]
    unroll.start()
    for chunk in chunks:
        made, layout = unroll.fetch(unroll.dispatch()), unroll.layout
        assert_same(step_batch(chunk, layout), step_batch(made, layout))
        assert_same(
            *(layout.ends.read(each.sections)._replace(episode_return=None) for each in (chunk, made))
        )


@settings(max_examples=14)
@given(
    envs=st.sampled_from([1, 3, 4, 13]),
    unroll=st.sampled_from([1, 5, 6, 16]),
    n_frames=st.sampled_from([None, 2, 7]),
    period=st.sampled_from([None, 4, 8]),
    slots=st.lists(st.integers(1, 9), min_size=1, max_size=3),
)
def test_any_ring_gets_exact_steps_and_no_step_twice(rich, envs, unroll, n_frames, period, slots):
    shape = {"envs": envs, "unroll": unroll, "n_frames": n_frames, "state_period": period}
    spec = dataclasses.replace(open_dataset(rich).spec, **shape)
    layout, locate, seen = Layout(spec), locator(rich, 3), []
    oracle = oracle_of(RICH, frame_stack={"n_frames": n_frames})
    for worker, room in enumerate(slots):
        chunks, last = list(prefill_chunks(str(rich), spec, slots, worker)), None
        assert len(chunks) <= room
        for chunk in chunks:
            batch = step_batch(Chunk.decode(chunk.encode(), layout), layout)
            found, at = batch.transitions(), locate(batch.extras)
            assert_same((found.obs, found.next_obs), (oracle.obs(*at), oracle.obs(*at, after=1)))
            assert_same((found.is_terminated, found.is_truncated), oracle.flags(*at))
            assert_same(found.reward, oracle.reward(*at))
            place = np.stack([batch.extras["lane"], at[2]], -1)
            assert (np.diff(place, axis=0) == (0, 1)).all()
            if last is not None and chunk.seq == last[0] + 1:
                assert (place[0] - last[1] == (0, 1)).all()
            last = chunk.seq, place[-1]
            seen += map(tuple, place.reshape(-1, 2).tolist())
            if period:
                starts = [a[layout.first_start(chunk.seq) :: period] for a in at]
                states = {k: v[: len(starts[0])] for k, v in layout.starts.read(chunk.sections).items()}
                assert_same(states, oracle.state(*starts))
    assert len(seen) == len(set(seen)) > 0
    if period is None:  # the rings are full, or the dataset is used up
        assert len(seen) == min(sum(slots), 6 * (60 // unroll) // envs) * envs * unroll


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": ArraySpec((5,), np.dtype("f4"))}, r"obs is float32\[4\] there and float32\[5\] here"),
        ({"extras": {"q": ArraySpec((), np.dtype("f4"))}}, "extras.q is absent there"),
        ({"action_space": Discrete(3)}, "the action space is"),
        ({"state_period": 4}, "the policy's state at no step"),
        ({"unroll": 65}, "too small for one chunk"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused_by_name(plain, change, message):
    with pytest.raises(ConfigError, match=rf"replay\.prefill: .*{message}"):
        next(prefill_chunks(str(plain), dataclasses.replace(open_dataset(plain).spec, **change), [4], 0))


@pytest.mark.parametrize(("unroll", "loaded"), [(8, 512), (40, 320)])
def test_it_says_how_much_is_loaded(plain, unroll, loaded, caplog):
    spec = dataclasses.replace(open_dataset(plain).spec, unroll=unroll)
    assert len(list(prefill_chunks(str(plain), spec, [99], 0))) * spec.chunk_steps == loaded
    assert f"loading {loaded} of the 512 steps" in caplog.text
    assert ("only whole chunks" in caplog.text) == (loaded < 512)


def test_extras_that_the_service_lacks_are_left_out(plain):
    spec = dataclasses.replace(open_dataset(plain).spec, extras={})
    oracle_of(PLAIN).check(step_batch(next(prefill_chunks(str(plain), spec, [4], 0)), Layout(spec)))


@pytest.mark.slow
def test_a_service_samples_the_dataset_that_prefilled_it(cluster, plain):
    # With another seed and no new weights, each worker adds one chunk that is not the dataset's.
    overrides = {
        "seed": 5,
        "workers": {"count": 1, "max_policy_lag": 0},
        "replay": {"prefill": str(plain), "n_step": 3},
    }
    oracle, known = oracle_of(PLAIN, replay={"n_step": 3}), rows(plain)["extras.key"].to_numpy()
    with stepstream.start(PLAIN, overrides=overrides) as run:
        batch = run.sample(4096, timeout=120)
        assert run.stats().size >= 512
    old = np.isin(batch.extras["key"], known)
    assert len(set(batch.extras["key"][old])) > 450
    at = locator(plain, 4)({name: values[old] for name, values in batch.extras.items()})
    steps, reward = oracle.window(*at)
    assert_same(batch.obs[old], oracle.obs(*at))
    assert_same(batch.next_obs[old], oracle.obs(*at[:2], at[2] + steps - 1, after=1))
    np.testing.assert_allclose(batch.reward[old], reward, rtol=1e-6, atol=1e-5)
