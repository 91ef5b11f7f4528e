"""What only `backend: inline` promises. What both backends do is tested on both, in the other files."""

import collections
import gc
import itertools
import signal
import sys
import threading
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
from service_rig import config, output_of, python, slow_on_ray, wait_until

import probe
import stepstream
from added import Added
from stepstream.client.prefetch import Stream
from stepstream.replay.store.episodes import EpisodeLog

ALONE = """
import sys
events = "subprocess.Popen os.fork os.posix_spawn os.exec os.system socket.bind socket.connect".split()
sys.addaudithook(lambda event, arguments: event in events and print(event, arguments))
import probe, stepstream

settings = probe.config(backend="inline", frame_stack={"n_frames": 3})
kept = {"checkpoint": sys.argv[1] + "/saved", "record": sys.argv[1] + "/recorded", "eval.workers": 1}
with stepstream.start(settings, kept) as run:
    probe.Oracle.of(run.config).check(run.sample(100))
    run.publish(probe.weights(1))
    run.evaluate(), run.stats(), run.checkpoint()
    stored = run.stats().steps_stored
assert len(stepstream.open_dataset(sys.argv[1] + "/recorded")) == stored
assert stepstream.collect(settings, 640, sys.argv[1] + "/collected", progress=False).steps == 640
print("ray" in sys.modules)
"""
LOCK_STEP = {"workers.max_policy_lag": 0, "replay.mode": "queue"}


def inline(**sections):
    return config(backend="inline", **sections)


def test_it_starts_no_process_opens_no_socket_and_never_imports_ray(tmp_path):
    assert output_of(python("-c", ALONE, tmp_path)) == "False\n"


def mlp_policy(env, key):
    def act(params, key, obs, state, ctx):
        logits = jax.numpy.tanh(obs @ params["first"]) @ params["second"]
        return jax.random.categorical(key, logits), state, {"logits": logits}

    first, second = jax.random.split(key)
    return stepstream.Policy(
        act, {"first": jax.random.normal(first, (4, 64)), "second": jax.random.normal(second, (64, 2))}
    )


def learn(backend, rounds, folder):
    """Weights that depend on every bit of the steps before, as a real learner's do."""
    settings = {"env": "cartpole-control", "policy": mlp_policy, "workers": {"envs": 32, "unroll": 16}}
    with stepstream.start(
        settings, LOCK_STEP | {"backend": backend, "checkpoint": folder}, resume=True
    ) as run:
        params, taken = run.restored() or run.params(), []
        for rollout in itertools.islice(run.rollouts(), rounds):
            change = rollout.transitions.extras["logits"].mean() / 50
            params = {name: leaf + change for name, leaf in params.items()}
            run.publish(params)
            taken.append((rollout, run.episodes()))
        run.checkpoint(extra=params)
    return taken


@pytest.mark.slow
def test_lock_step_gives_rays_steps_and_either_resumes_the_others_checkpoint(cluster, tmp_path):
    undisturbed = learn("inline", 9, tmp_path / "alone")
    mixed = [
        each for backend in ("inline", "ray", "inline") for each in learn(backend, 3, tmp_path / "mixed")
    ]
    probe.assert_same([rollout for rollout, _ in mixed], [rollout for rollout, _ in undisturbed])
    returns = (np.sort(np.concatenate([found.returns for _, found in run])) for run in (mixed, undisturbed))
    probe.assert_same(*returns)


def test_a_publish_before_the_first_rollout_reaches_the_second_as_on_ray(backend):
    with stepstream.start(config(backend=backend), LOCK_STEP) as run:
        if backend == "ray":
            wait_until(lambda: run.stats().steps_stored == 64)
        run.publish(probe.weights(1))
        rollouts = itertools.islice(run.rollouts(), 2)
        assert [np.unique(each.transitions.policy_version).tolist() for each in rollouts] == [[0], [1]]


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_an_off_policy_run_repeats_from_its_seed_whatever_else_is_asked(sampler):
    def batches(seed, is_nosy):
        replay = {"capacity": 12 * 32, "shards": 2, "sampler": sampler, "n_step": 3, "min_size": 100}
        with stepstream.start(inline(seed=seed, workers={"count": 3}, replay=replay)) as run:
            for number, batch in zip(range(1, 120), run.batches(10), strict=False):
                if sampler == "prioritized":
                    run.update_priorities(batch.key, batch.reward * number)
                if number % 7 == 0:
                    run.publish(probe.weights(number // 7))
                if is_nosy and number % 3 == 0:
                    run.stats(), run.episodes()
                yield batch
            probe.Oracle.of(run.config).check(batch)

    first = list(batches(0, False))
    probe.assert_same(list(batches(0, True)), first)
    assert not np.array_equal(list(batches(1, False))[-1].obs, first[-1].obs)


@pytest.mark.parametrize(("ratio", "stored"), [(None, 3200), (4, 800), (0.5, 6400)])
def test_workers_step_only_for_a_learner_and_keep_to_the_ratio(ratio, stored):
    with stepstream.start(inline(replay={"samples_per_insert": ratio})) as run:
        assert run.stats().steps_stored == 0
        collections.deque(itertools.islice(run.batches(32, prefetch=0), 100), 0)
        assert (run.stats().steps_sampled, run.stats().steps_stored) == (3200, stored)
        assert run.config.replay.samples_per_insert == ratio


@pytest.mark.parametrize(("publishes", "versions"), [(1, [0, 1, 1, 2, 3]), (2, [0, 2, 4, 6, 8])])
def test_a_buffers_worker_runs_ahead_only_by_one_version(publishes, versions):
    with stepstream.start(inline(workers={"count": 1})) as run:
        for _ in versions:
            run.sample(32)
            for _ in range(publishes):
                run.publish(probe.weights(run.stats().policy_version + 1))
        chunks = list(itertools.islice(run.steps(), 5))
    for chunk in chunks:
        probe.Oracle.of(run.config).check(chunk)
    assert [chunk.policy_version for chunk in chunks] == versions


def test_a_second_start_compiles_nothing_and_a_changed_policy_is_not_stale(tmp_path, monkeypatch, caplog):
    def first_action(action):
        policy = {
            "id": lambda env, key: stepstream.Policy(lambda _, key, obs, state, ctx: (action, state, {}))
        }
        caplog.clear()
        with jax.log_compiles(), stepstream.start(inline(policy=policy, eval={"workers": 1})) as run:
            run.evaluate()
            return run.sample(1).act[0], caplog.text.count("Finished XLA compilation")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (first, compiles), second, (third, _) = first_action(5), first_action(5), first_action(6)
    assert compiles > 0 and (first, second, third) == (5, (5, 0), 6)


def test_without_jit_a_breakpoint_is_hit_at_every_step_with_real_values():
    def make_policy(env, key):
        def act(params, key, obs, state, ctx):
            jax.debug.callback(seen.append, ctx.lane)
            calls.append(obs)
            return 0, state, {}

        return stepstream.Policy(act)

    seen, calls = [], []
    with jax.disable_jit(), stepstream.start(inline(policy={"id": make_policy}, workers={"count": 1})) as run:
        del seen[:], calls[:]
        probe.Oracle.of(run.config).check(run.sample(32))
    assert len(calls) == 8 and sorted(map(int, seen)) == sorted([0, 1, 2, 3] * 8)


def test_a_breakpoint_in_a_policy_is_hit(monkeypatch):
    def make_policy(env, key):
        def act(params, key, obs, state, ctx):
            breakpoint()
            return 0, state, {}

        return stepstream.Policy(act)

    hits = []
    monkeypatch.setattr("sys.breakpointhook", lambda: hits.append(traceback.extract_stack()[-2].name))
    with stepstream.start(inline(policy={"id": make_policy})):
        assert set(hits) == {"act"}


def test_an_error_carries_the_users_own_frames_for_a_debugger():
    def make_policy(env, key):
        return stepstream.Policy(lambda *_: 1 / 0)

    with pytest.raises(stepstream.ServiceError, match="ZeroDivisionError") as caught:
        stepstream.start(inline(policy={"id": make_policy}))
    innermost = traceback.extract_tb(caught.tb)[-1]
    assert (innermost.filename, innermost.name) == (__file__, "<lambda>")


def test_what_needs_other_processes_is_refused_by_name(tmp_path):
    with stepstream.start(inline(replay={"mode": "queue"})) as run:
        for name, call in {
            "scale": lambda: run.scale(1),
            "wait": run.wait,
            "connect": lambda: stepstream.connect(run.name),
            "stop": lambda: stepstream.stop(run.name),
            r"rollouts\(shard": lambda: run.rollouts(shard=(0, 2)),
            "address": lambda: stepstream.start(inline(), address="127.0.0.1:1"),
            "address=": lambda: stepstream.collect(inline(), 10, tmp_path, address="127.0.0.1:1"),
            "workers.gpus=1": lambda: stepstream.start(inline(workers={"gpus": 1})),
        }.items():
            with pytest.raises(ValueError, match=f"^{name}.*backend=inline"):
                call()
        probe.Oracle.of(run.config).check(next(run.rollouts()))


def test_a_learner_that_owes_a_publish_is_told_at_once_unless_another_thread_could_make_it(monkeypatch):
    with stepstream.start(inline(), LOCK_STEP) as run:
        rollouts = run.rollouts(timeout=None)
        next(rollouts)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="publish version 1"):
            patch.setattr(threading, "enumerate", lambda: [threading.main_thread()])
            next(rollouts)
        threading.Timer(0.1, run.publish, [probe.weights(1)]).start()
        assert (next(rollouts).transitions.policy_version == 1).all()


@pytest.mark.parametrize("moment", ["computing", "storing"])
def test_ctrl_c_in_the_middle_of_a_chunk_loses_and_repeats_nothing(monkeypatch, moment):
    with stepstream.start(inline(workers={"count": 1}, replay={"mode": "queue"})) as run:
        oracle, steps = probe.Oracle.of(run.config), run.steps()
        next(steps)
        source = run._backend._service.workers[0].producer.source
        owner, name = (type(source), "fetch") if moment == "computing" else (EpisodeLog, "add")
        real = getattr(owner, name)

        def interrupted(*arguments):
            signal.raise_signal(signal.SIGINT)
            return real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupted)
            next(steps)
        for seq in (1, 2, 3):
            oracle.check(batch := next(steps))
            assert batch.seq == seq
        assert run.episodes().returns.tolist() == oracle.episodes(0, 0, 32)[0].tolist()


def test_a_long_fill_is_progress_and_only_a_learner_that_is_stuck_is_warned(monkeypatch, caplog):
    monkeypatch.setattr("stepstream.client.timeouts.LONG_S", 0)
    monkeypatch.setattr("stepstream.client.timeouts._WARN_S", 0)
    with stepstream.start(inline(replay={"min_size": 2000})) as run:
        run.sample(1)
    assert "filling: replay holds" in caplog.text and {each.levelname for each in caplog.records} == {"INFO"}
    with stepstream.start(inline(), LOCK_STEP) as run:
        next(rollouts := run.rollouts())
        threading.Timer(2, run.publish, [probe.weights(1)]).start()
        next(rollouts)
    (warning,) = (each.getMessage() for each in caplog.records if each.levelname == "WARNING")
    assert warning.startswith("still waiting") and "publish version 1" in warning


@pytest.mark.parametrize("lag", [0, 1])
def test_weights_on_the_device_outlive_their_donation_and_reach_all_who_ask(lag, tmp_path):
    update = jax.jit(lambda weights: {"version": weights["version"] + 1}, donate_argnums=0)
    kept = {"checkpoint": tmp_path, "eval": {"workers": 1, "every": 0}, "workers.max_policy_lag": lag}
    with stepstream.start(inline(), LOCK_STEP | kept) as run:
        oracle, weights = probe.Oracle.of(run.config), update(jax.device_put(run.params()))
        for seq, rollout in zip(range(6), run.rollouts(), strict=False):
            oracle.check(rollout)  # whose actions are their version
            assert (rollout.transitions.policy_version == max(0, seq - lag)).all()
            assert run.publish(weights) == run.stats().policy_version == seq + 1
            weights = update(weights)
            if seq == 2:
                assert run.params() == probe.weights(3)
            if seq == 3:
                assert (run.evaluate().info["action"] == 4).all()
        with pytest.raises(ValueError, match="version: got float32"):
            run.publish({"version": jax.numpy.float32(1)})
        assert run.publish(weights) == 7
    assert stepstream.load_params(tmp_path) == probe.weights(7)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_closed_run_lets_go_of_the_added_episodes():
    def shared_files():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("/memfd:")

    before = shared_files()
    with stepstream.start(inline(workers={"count": 0})) as run:
        run.add_episodes(Added(run.config).episodes(5))
        run.sample(8)
        assert shared_files() > before
    assert shared_files() <= before and "closed" in repr(run)


def test_weights_on_the_device_may_hold_a_typed_key():
    def make_policy(env, key):
        def act(params, key, obs, state, ctx):
            return jax.random.key_data(params["key"])[1].astype(np.int32), state, {}

        return stepstream.Policy(act, {"key": jax.random.key(0)})

    with stepstream.start(inline(policy={"id": make_policy})) as run:
        run.publish({"key": jax.random.key(7)})
        assert run._backend._service.weights._on_device and (run.sample(8).act == 7).all()
        assert run.params()["key"].tolist() == [0, 7]


def test_a_nan_in_weights_on_the_device_is_warned_of(caplog):
    with stepstream.start({"backend": "inline", "policy": mlp_policy, "workers": {"envs": 2}}) as run:
        weights = jax.device_put(run.params())
        run.publish(weights | {"second": weights["second"] * np.nan})
        run.publish(weights)
    assert "have a NaN at second, in version 1" in caplog.text


@slow_on_ray
def test_workers_have_their_own_kwargs_and_leave_the_learners_model_alone(backend):
    import gymnasium

    class Drawing(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

        def __init__(self, generator):
            self.generator = generator

        def reset(self, seed=None, options=None):
            return self.generator.random(1, np.float32), {}

        def step(self, action):
            return self.generator.random(1, np.float32), 0.0, False, False, {}

    def make_policy(env, key):
        def act(params, rng, obs, state, ctx):
            model[:] = params["weight"]  # as load_state_dict does
            return np.zeros(len(obs), np.int64), state, {}

        return stepstream.HostPolicy(act, {"weight": np.zeros(1)})

    model, generator = np.ones(1), np.random.default_rng(0)
    env = {"id": Drawing, "kwargs": {"generator": generator}}
    settings = {"backend": backend, "env": env, "policy": make_policy, "workers": {"envs": 1, "unroll": 4}}
    with stepstream.start(settings, LOCK_STEP) as run:
        obs = next(run.rollouts()).transitions.obs
    assert (obs[:, 0] == obs[:, 1]).all()
    assert (model[0], generator.random()) == (1, np.random.default_rng(0).random())


@slow_on_ray
def test_a_chunk_that_an_interrupt_keeps_from_the_learner_comes_again(backend, monkeypatch):
    def interrupted(stream, deadline):
        in_turn(stream, deadline)
        raise KeyboardInterrupt

    in_turn = Stream._in_turn
    with stepstream.start(config(backend=backend, workers={"count": 1}, replay={"mode": "queue"})) as run:
        steps = run.steps()
        assert next(steps).seq == 0
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Stream, "_in_turn", interrupted)
            next(steps)
        assert [next(steps).seq, next(steps).seq] == [1, 2]


def test_a_workers_error_still_leaves_a_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(stepstream.ServiceError, match="ZeroDivision"):  # noqa: SIM117
        with stepstream.start(inline(), {"checkpoint": tmp_path}) as run:
            run.sample(64)
            monkeypatch.setattr(
                type(run._backend._service.workers[0].producer.source), "fetch", lambda *_: 1 / 0
            )
            run.sample(64)
    monkeypatch.undo()
    with stepstream.start(inline(), {"checkpoint": tmp_path}, resume=True) as run:
        assert run.stats().steps_stored == 64
        probe.Oracle.of(run.config).check(run.sample(500))


def test_by_default_only_the_weights_that_are_asked_about_are_scored():
    with stepstream.start(inline(eval={"workers": 1, "envs": 4})) as run:
        for version in range(1, 4):
            run.publish(probe.weights(version))
        assert [score.policy_version for score in run.evaluations()] == [3]
        cyclic = {}
        cyclic["version"] = cyclic
        with pytest.raises(ValueError, match="contains itself"):
            run.publish(cyclic)


def test_every_version_that_is_due_is_scored():
    with stepstream.start(inline(eval={"workers": 1, "envs": 4, "every": 2})) as run:
        for version in range(1, 6):
            run.publish(probe.weights(version))
        scores = run.evaluations()
    assert [(score.policy_version, score.info["action"][0]) for score in scores] == [(0, 0), (2, 2), (4, 4)]


def test_checkpoints_are_saved_by_the_clock_and_a_resume_may_have_other_workers(tmp_path):
    saved = {"checkpoint": {"dir": tmp_path, "every_s": 0.01}, "replay.capacity": 12 * 32}
    with stepstream.start(inline(workers={"count": 3}), saved) as run:
        wait_until(lambda: run.sample(96) and run.stats().checkpoints > 1)
        run.sample(1000)
    with stepstream.start(inline(workers={"count": 2, "max_count": 4}), saved, resume=True) as run:
        oracle = probe.Oracle.of(run.config)
        assert 2 in oracle.locate(run.sample(64).key)[0]
        oracle.check(batch := run.sample(2000))
        assert set(oracle.locate(batch.key)[0]) == {0, 1}


@pytest.mark.slow
def test_collect_writes_the_same_parts_on_both_backends(cluster, tmp_path):
    def parts(backend):
        settings = config(backend=backend, dataset={"part_steps": 96})
        stepstream.collect(settings, 320, tmp_path / backend, progress=False)
        stepstream.collect(settings, 640, tmp_path / backend, resume=True, progress=False)
        return {path.name: path.read_bytes() for path in (tmp_path / backend).glob("*.parquet")}

    assert len(own := parts("inline")) == 8 and own == parts("ray")
