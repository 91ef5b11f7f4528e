"""`envpool/`, against a plain loop over EnvPool, in which each end is followed by a step that only resets."""

import contextlib
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

envpool = pytest.importorskip("envpool")

import stepstream  # noqa: E402
from host.gym_envs import assert_same, chunks, done, finished, scores  # noqa: E402
from stepstream_proto import tree  # noqa: E402
from stepstream_proto.stacks import step_batch  # noqa: E402
from stepstream_workers import device  # noqa: E402
from stepstream_workers.building import source_of  # noqa: E402
from stepstream_workers.keys import Purpose, lane_keys  # noqa: E402
from stepstream_workers.loading.job import Job, JobError  # noqa: E402

pytestmark = [pytest.mark.suite, pytest.mark.filterwarnings("ignore:.*precision lowered")]
LIVES = {"episodic_life": True, "reward_clip": True}


def first_seed(seed=0, worker=0):
    return int(lane_keys(seed, worker, 0, 1, Purpose.RESET)[0, 1] >> 2)


def check_against_a_plain_loop(batches, name, seed=0, **settings):
    """Replays one worker's first batches, a lane at a time. Returns each lane's `info` of each step."""
    step = tree.map_leaves(lambda *parts: np.concatenate(parts), *(batch.step for batch in batches))
    n_steps, lanes = step.reward.shape
    first, infos = first_seed(seed, int(batches[0].worker)), []

    def only(values, *at):
        return tree.map_leaves(lambda leaf: np.squeeze(leaf[at or 0]), values)

    for lane in range(lanes):
        pool = envpool.make_gymnasium(name, seed=first + lane, **settings)
        assert_same(only(batches[0].first_obs, lane), only(pool.reset()[0]))
        infos.append([])
        for t in range(n_steps):
            *results, info = only(pool.step(step.act[t, lane][None]))
            found = step.obs, step.reward, step.is_terminated, step.is_truncated, step.info
            assert_same(only(found, t, lane), (*results, {key: info[key] for key in step.info}))
            infos[lane].append(info)
            if results[2] or results[3]:
                assert_same(only(step.init_obs, t, lane), only(pool.step(step.act[t, lane][None])[0]))
    return step, infos


def test_terminations_and_time_limits_are_envpools_own_without_its_reset_steps():
    batches = chunks(4, worker=1, env="envpool/CartPole-v1", seed=5, envs=6, unroll=20, max_episode_steps=18)
    step, _ = check_against_a_plain_loop(batches, "CartPole-v1", seed=5, max_episode_steps=18)
    assert step.is_terminated.any() and step.is_truncated.any()
    assert (step.reward == 1).all()  # a reset step has none
    assert step.info == {}


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "FrozenLake-v1", "MiniGrid-Empty-5x5-v0", "CheetahRun-v1", "Hopper-v4"]
)
def test_continuous_actions_and_every_kind_of_observation(name):
    batches = chunks(2, env=f"envpool/{name}", envs=3, unroll=10, max_episode_steps=7)
    step, _ = check_against_a_plain_loop(batches, name, max_episode_steps=7)
    assert done(step).sum() >= 6
    assert isinstance(step.obs, dict) == name.startswith(("MiniGrid", "Cheetah"))


def test_a_limit_above_envpools_replaces_it():
    [batch] = chunks(1, env="envpool/Pendulum-v1", envs=1, unroll=210, max_episode_steps=205)
    assert np.flatnonzero(batch.step.is_truncated).tolist() == [204]


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("MountainCar-v0", 200),
        ("Taxi-v3", 200),
        ("MiniGrid-Empty-16x16-v0", 1024),
        ("Reacher-v4", 50),
        ("CartpoleBalance-v1", 1000),
        ("FetchReach-v4", 50),
        ("Roundabout-v0", 11),
        ("Sokoban-v0", 120),
    ],
)
def test_each_familys_own_time_limit_is_a_truncation(name, limit):
    [batch] = chunks(1, env=f"envpool/{name}", envs=4, unroll=limit)
    lasted = ~done(batch.step)[:-1].any(axis=0)
    assert lasted.any() and batch.step.is_truncated[-1, lasted].all()
    assert not batch.step.is_terminated[-1, lasted].any()


@pytest.mark.parametrize(("name", "limit"), [("SpaceInvaders-v5", 27_000), ("Breakout-v5", 110)])
def test_the_learner_gets_clipped_lives_and_scores_are_whole_games(name, limit):
    job = {"env": f"envpool/{name}", "env_kwargs": LIVES, "envs": 1, "max_episode_steps": limit}
    own = {"stack_num": 1, "max_episode_steps": limit} | LIVES
    step, [infos] = check_against_a_plain_loop(chunks(1, unroll=800, **job), name, **own)
    assert step.obs.shape == (800, 1, 84, 84) and sorted(step.info) == ["lives", "reward", "terminated"]
    last = next(t for t, info in enumerate(infos) if info["terminated"] or step.is_truncated[t, 0])
    true, first_life = np.cumsum([info["reward"] for info in infos]), np.flatnonzero(done(step))[0]
    assert first_life < last
    assert last == limit - 1 if name == "Breakout-v5" else true[last] > step.reward.sum()

    episodes, _ = finished(1, unroll=last + 1, **job)
    assert (episodes.returns.tolist(), episodes.lengths.tolist()) == ([true[last]], [last + 1])
    [whole], [cut] = scores(800, **job), scores(first_life + 1, **job)
    assert (*whole.returns, *whole.lengths) == (true[last], last + 1)
    assert (*cut.returns, *cut.lengths) == (true[first_life], first_life + 1)


def test_a_reset_from_the_learner_starts_a_new_game_under_episodic_life():
    job = Job(env="envpool/Breakout-v5", env_kwargs=LIVES, envs=2, unroll=80)
    with contextlib.closing(source_of(job)) as source:
        source.start()
        before = step_batch(source.fetch(source.dispatch()), source.layout).step
        source.set_env_params(b"", resets=1)
        after = step_batch(source.fetch(source.dispatch()), source.layout).step
    assert (before.info["lives"][-1] < 5).all() and after.is_truncated[0].all()
    assert (after.info["lives"][1] == 5).all()


def test_colours_come_last_and_stack_as_channels():
    settings = {"gray_scale": False, "img_height": 40}
    [batch] = chunks(1, env="envpool/Pong-v5", env_kwargs=settings, envs=1, unroll=1)
    planes = envpool.make_gymnasium("Pong-v5", seed=first_seed(), stack_num=1, **settings).reset()[0]
    assert_same(batch.first_obs, planes.transpose(0, 2, 3, 1))


def test_seeds_differ_by_lane_worker_and_config_and_repeat_whatever_the_threads(monkeypatch):
    def steps(worker=0, seed=0, threads=1):
        monkeypatch.setattr(device, "_threads", threads)
        return chunks(1, worker, env="envpool/CartPole-v1", seed=seed, envs=5, unroll=40)[0]

    firsts = np.concatenate([each.first_obs for each in (steps(), steps(worker=1), steps(seed=1))])
    assert len(np.unique(firsts, axis=0)) == 15
    assert_same(steps(), steps(threads=3))
    first, second = scores(500, times=2, env="envpool/CartPole-v1")
    assert_same(first, second)


@pytest.mark.parametrize(("cores", "kwargs", "most"), [(1, {}, 1), (3, {}, 3), (1, {"num_threads": 2}, 2)])
def test_a_pool_has_the_workers_threads(monkeypatch, cores, kwargs, most):
    pools, make = [], envpool.make_gymnasium
    monkeypatch.setattr(envpool, "make_gymnasium", lambda *a, **k: pools.append(make(*a, **k)) or pools[-1])
    monkeypatch.setattr(device, "_threads", cores)
    chunks(1, env="envpool/CartPole-v1", env_kwargs=kwargs, envs=16)
    assert max(pool.config["num_threads"] for pool in pools) == most


def test_info_that_is_named_is_stored_and_the_rest_is_in_an_episodes_last():
    job = {"env": "envpool/CartPole-v1", "unroll": 60}
    [batch], (episodes, _) = chunks(1, info=("elapsed_step",), **job), finished(1, **job)
    assert_same(batch.step.info["elapsed_step"][done(batch.step)], episodes.lengths)
    assert_same(episodes.info, {"elapsed_step": episodes.lengths})


def test_gymnasiums_vector_wrappers_and_obs_to_array_apply():
    job = {"env": "envpool/CartPole-v1", "unroll": 60}
    wrappers = (("gymnasium.wrappers.vector:ClipReward", {"max_reward": 0.5}),)
    [plain], [changed] = chunks(1, **job), chunks(1, wrappers=wrappers, obs_to_array=lambda x: x[:2], **job)
    assert_same((changed.step.obs, changed.step.reward), (plain.step.obs[..., :2], plain.step.reward / 2))
    assert_same(finished(1, wrappers=wrappers, **job)[0].returns, finished(1, **job)[0].returns)


def test_record_episode_statistics_reports_each_lanes_own_episodes():
    wrappers = (("gymnasium.wrappers.vector:RecordEpisodeStatistics", {}),)
    episodes, _ = finished(1, env="envpool/CartPole-v1", wrappers=wrappers, envs=8, unroll=60)
    assert len(set(episodes.lengths)) > 5
    assert_same(episodes.info["episode"]["l"], episodes.lengths)


def test_normalize_reward_keeps_a_lanes_return_while_others_are_reset(monkeypatch):
    monkeypatch.setattr(device, "_threads", 1)  # or each half of the lanes has statistics of its own
    wrappers = (("gymnasium.wrappers.vector:NormalizeReward", {"gamma": 0.9}),)
    [batch] = chunks(1, env="envpool/CartPole-v1", wrappers=wrappers, envs=64, unroll=60)
    returns = [np.zeros(64)]
    for is_terminated, was_done in zip(batch.step.is_terminated, [False, *done(batch.step)], strict=False):
        returns.append(1 + 0.9 * np.where(was_done | (is_terminated != 0), 0, returns[-1]))
    np.testing.assert_allclose(batch.step.reward[-1], 1 / np.std(returns[1:]), rtol=1e-3)


def off_the_scale(env, key):
    return stepstream.HostPolicy(lambda params, rng, obs, state, ctx: (np.full(len(obs), 2), state, {}))


@pytest.mark.parametrize(
    ("name", "job", "message"),
    [
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("TicTacToe-v1", {}, "has 2 players"),
        ("Maze-v0", {}, "time limits and terminations.*use jumanji/Maze-v0"),
        ("Jumanji/Game2048-v1", {}, "time limits and terminations.*use jumanji/Game2048-v1"),
        ("CartPole-v1", {"env_kwargs": {"max_num_players": 2}}, "one player's game"),
        ("CartPole-v1", {"env_kwargs": {"batch_size": 2}}, "lanes step together"),
        ("CartPole-v1", {"env_kwargs": {"seed": 2}}, "the config's seed"),
        ("CartPole-v1", {"env_kwargs": {"num_threads": -1}}, "is not from 0"),
        ("CartPole-v1", {"env_kwargs": {"from_pixels": True}}, "only supported for MuJoCo"),
        ("CartPole-v1", {"policy": off_the_scale}, r"action 2, which is not in Discrete\(2\)"),
        ("Pong-v5", {"env_kwargs": {"stack_num": 4}}, "frame_stack.n_frames"),
        ("Pong-v5", {"env_kwargs": {"reward_clipping": True}}, "did you mean 'reward_clip'"),
        ("Pong-v5", {"env_kwargs": {"noop_max": 0}}, "its least is 1"),
        ("Pong-v5", {"env_kwargs": {"gray_scale": "no"}}, "'no' is no bool"),
    ],
)
def test_what_cannot_work_is_refused_by_its_cause(name, job, message):
    with pytest.raises(JobError, match=message):
        chunks(1, env=f"envpool/{name}", **job)


def test_a_pool_from_a_factory_is_refused_since_it_cannot_be_seeded():
    with pytest.raises(JobError, match="write envpool/ID"):
        chunks(1, env=lambda num_envs: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs))


def test_a_service_evaluates_and_gives_a_learner_and_a_dataset_envpools_steps(backend, tmp_path):
    config = {"backend": backend, "env": "envpool/CartPole-v1", "workers": {"count": 1, "unroll": 20}}
    evaluated = {"replay": {"mode": "queue"}, "eval": {"workers": 1, "envs": 3, "every": 0}}
    with stepstream.start(config | evaluated) as run:
        batches, score = list(itertools.islice(run.steps(), 2)), run.evaluate()
    step, _ = check_against_a_plain_loop(batches, "CartPole-v1")
    assert step.reward.shape == (40, 32) and done(step).any()
    assert_same(score.returns, score.lengths)
    stepstream.collect(config, 40 * 32, tmp_path / "data")
    check_against_a_plain_loop(list(stepstream.open_dataset(tmp_path / "data").steps()), "CartPole-v1")


@pytest.mark.long
def test_check_passes_and_play_shows_a_whole_game(tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(
            {"env": {"id": "envpool/Breakout-v5", "kwargs": LIVES}, "workers": {"count": 1, "envs": 2}}
        )
    )
    command = [sys.executable, "-m", "stepstream"]
    (tmp_path / "cartpole.yaml").write_text("env: envpool/CartPole-v1")
    subprocess.run([*command, "check", tmp_path / "cartpole.yaml"], check=True)
    play = [*command, "play", config, "--out", tmp_path / "out.gif", "--json"]
    played = json.loads(subprocess.run(play, check=True, stdout=subprocess.PIPE).stdout)
    [score] = scores(27_000, env="envpool/Breakout-v5", env_kwargs=LIVES, envs=1)
    assert played["length"] == score.lengths[0] > 100
