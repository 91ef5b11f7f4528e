"""A host source leaves nothing behind in its process: no open environment, and no changed global state."""

import contextlib
import gc
import random

import gymnasium as gym
import numpy as np
import pytest
from gym_envs import Walk, assert_same, chunks
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import stepstream
from stepstream import HostPolicy
from stepstream.envs import make_env
from stepstream_proto.stacks import step_batch
from stepstream_workers import device
from stepstream_workers.building import source_of
from stepstream_workers.loading.job import Job, JobError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Marked(Walk):
    """It has a file for as long as it is open, in whichever process."""

    def __init__(self, folder, most=99, fails=False):
        super().__init__()
        if len(list(folder.iterdir())) == most:
            raise OSError("no licence is left")
        self.mark, self.fails = folder / random.SystemRandom().randbytes(8).hex(), fails
        self.mark.touch()

    def close(self):
        self.mark.unlink()
        if self.fails and any(self.mark.parent.iterdir()):
            raise OSError("it is busy")


@pytest.mark.parametrize(
    "vector",
    [
        None,
        SyncVectorEnv,
        AsyncVectorEnv,
        lambda makers: AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda makers: VectorWrapper(AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)),
        lambda makers: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(makers)),
    ],
)
def test_every_environment_is_closed_once(tmp_path, vector):
    def single():
        return Marked(tmp_path)

    source = source_of(Job(env=(lambda: vector([single])) if vector else single, envs=2, unroll=2))
    source.start()
    source.fetch(source.dispatch())
    assert len(list(tmp_path.iterdir())) == 2
    source.close()
    source.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "kwargs", "error"),
    [
        ({}, {"most": 3}, "no licence"),
        ({}, {"fails": True}, "busy"),
        ({"wrappers": ((lambda env: None, {}),)}, {}, "must return a gymnasium.Env"),
        ({"info": ("nothing",)}, {}, "has no 'nothing'"),
    ],
)
def test_environments_are_closed_whatever_fails(tmp_path, settings, kwargs, error):
    with pytest.raises((OSError, JobError), match=error):
        chunks(1, env=lambda: Marked(tmp_path, **kwargs), **settings)
    assert not list(tmp_path.iterdir())


def test_a_copy_that_is_never_sampled_is_closed(tmp_path):
    make_env(Marked, folder=tmp_path)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_vector_whose_process_has_died_is_closed():
    made = []

    def make(num_envs):
        made.append(AsyncVectorEnv([Walk] * num_envs))
        return made[-1]

    source = source_of(Job(env=make, envs=4))
    source.start()
    made[-1].processes[0].kill()
    made[-1].processes[0].join()
    source.close()
    assert not any(process.is_alive() for env in made for process in env.processes)


class Legacy(Walk):
    """It draws from the global generators."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random() + random.random(), *rest


def seeding_policy(env, key):
    np.random.seed(1)
    return HostPolicy(lambda params, rng, obs, state, ctx: (np.random.randint(3, size=4), state, {}))


def test_sources_in_one_process_share_no_global_generator_with_each_other_or_the_learner():
    job = {"env": Legacy, "policy": seeding_policy, "envs": 4, "unroll": 5}
    alone = [chunks(2, worker, **job) for worker in (0, 1)]
    assert not np.intersect1d(alone[0][0].step.reward, alone[1][0].step.reward).size

    np.random.seed(7)
    random.seed(7)
    drawn = []
    with contextlib.ExitStack() as opened:
        sources = [opened.enter_context(contextlib.closing(source_of(Job(**job), w))) for w in (0, 1)]
        for seq in range(2):
            for source, batches in zip(sources, alone, strict=True):
                assert_same(step_batch(source.fetch(source.dispatch()), source.layout), batches[seq])
                drawn.append((np.random.random(), random.random()))
    np.random.seed(7)
    random.seed(7)
    assert drawn == [(np.random.random(), random.random()) for _ in range(4)]


def test_a_vectors_steps_do_not_depend_on_the_cores(monkeypatch):
    class Shared(SyncVectorEnv):
        """Its rewards depend on its size, as they would on a generator that its lanes share."""

        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards + self.num_envs, *rest

    def steps(threads):
        monkeypatch.setattr(device, "_threads", threads)
        return chunks(1, env=lambda num_envs: Shared([Walk] * num_envs))

    assert_same(steps(1), steps(2))


@pytest.mark.slow
def test_a_policys_pytorch_settings_are_its_own():
    torch = pytest.importorskip("torch")

    def modes():
        return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()

    def policy(env, key):
        torch.set_num_threads(before[0] + 1)
        torch.set_grad_enabled(False)

        def act(params, rng, obs, state, ctx):
            assert modes()[:2] == (before[0] + 1, False)
            return torch.randint(3, (4,)), state, {"value": torch.full((4,), 0.5, dtype=torch.bfloat16)}

        return HostPolicy(act)

    before = modes()
    first, again = (chunks(2, env=Walk, policy=policy) for _ in range(2))
    assert modes() == before and (first[0].extras["value"] == 0.5).all()
    assert_same(first, again)


def test_an_inline_service_closes_its_workers_and_its_evaluators_environments(tmp_path):
    config = {"env": lambda: Marked(tmp_path), "workers": {"count": 2, "envs": 2, "unroll": 4}}
    with stepstream.start(config | {"backend": "inline", "eval": {"workers": 1, "envs": 3}}) as run:
        run.sample(4)
        run.evaluate()
        assert len(list(tmp_path.iterdir())) == 7
    assert not list(tmp_path.iterdir())
