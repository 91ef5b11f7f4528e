"""Environments that a script registers with a suite, made in the tests' own process."""

import subprocess
import sys

import pytest

from stepstream.envs import make_env
from stepstream_workers.loading import ids
from stepstream_workers.loading.shipping import unpack_job
from stepstream_workers.loading.versions import package_name

pytestmark = pytest.mark.suite

SCRIPTS = {
    "brax/Mine": """
from brax.envs.fast import Fast
class Mine(Fast): ...
suite.envs.register_environment("Mine", Mine)
suite.envs.register_environment("alias", Fast)
""",
    "gymnax/Mine": """
from gymnax.environments import CartPole
class Mine(CartPole): ...
suite.register("Mine", Mine)
suite.register("alias", CartPole)
""",
    "jumanji/Mine-v0": """
from jumanji.environments import Maze
class Mine(Maze): ...
suite.register("Mine-v0", "__main__:Mine", kwargs={"time_limit": 7})
suite.register("Alias-v0", "jumanji.environments:Maze")
""",
    "myriad/Mine": """
own = suite.envs.get_env_info("cartpole-control")
suite.envs.register_env("Mine", lambda **kwargs: own.make_fn(**kwargs), own.config_cls)
suite.envs.register_env("alias", own.make_fn, own.config_cls)
""",
    "navix/Mine": """
suite.register_env("Mine", lambda **kwargs: suite.environments.Room.create(4, 4, **kwargs))
suite.register_env("alias", functools.partial(suite.environments.Room.create, 5, 5))
""",
    "playground/Mine": """
tasks = suite.dm_control_suite
class Mine(tasks.pendulum.SwingUp): ...
tasks.register_environment("Mine", Mine, tasks.pendulum.default_config)
tasks.register_environment("alias", tasks.pendulum.SwingUp, tasks.pendulum.default_config)
""",
    "xminigrid/MiniGrid-Mine": """
from xminigrid.envs.minigrid.empty import Empty
class Mine(Empty): ...
suite.register("MiniGrid-Mine", "__main__:Mine", height=5, width=5)
suite.register("MiniGrid-Alias", "xminigrid.envs.minigrid.empty:Empty")
""",
}
DRIVER = """
import functools, sys, cloudpickle
import {name} as suite
{also}
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.shipping import pack_job
{script}
open(sys.argv[1], "wb").write(pack_job(Job(), cloudpickle.Pickler))
"""


@pytest.mark.parametrize("id", SCRIPTS)
def test_what_a_script_registers_can_be_made_in_another_process(id, tmp_path, caplog):
    name, path = id.split("/")[0], tmp_path / "job"
    also = f"import {name}.envs" if name in ("brax", "myriad") else ""
    driver = DRIVER.format(name=package_name(name), also=also, script=SCRIPTS[id])
    done = subprocess.run([sys.executable, "-c", driver, path], capture_output=True, text=True)
    assert done.returncode == 0 and "cannot be sent" not in done.stderr, done.stderr
    before = set(ids.suite_ids(name))
    unpack_job(path.read_bytes())
    unpack_job(path.read_bytes())
    added = set(ids.suite_ids(name)) ^ before
    assert len(added) == 2 and id in added and "missing here" not in caplog.text
    for each in added:
        assert make_env(each, max_steps=3).config.max_steps == 3
