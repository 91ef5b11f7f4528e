import pytest

from stepstream import ConfigError
from stepstream.runtime.ray.runtime_envs import upload_runtime_env


@pytest.mark.slow
def test_an_actor_gets_local_folders_and_variables(cluster, tmp_path):
    import ray

    for name, text in {"work/level.txt": "#.#", "tiles/__init__.py": "KIND = 7"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    settings = {
        "working_dir": f"{tmp_path}/work",
        "py_modules": [f"{tmp_path}/tiles"],
        "env_vars": {"A": "b"},
    }

    @ray.remote(num_cpus=0, runtime_env=upload_runtime_env(settings))
    class Actor:
        def look(self):
            import os
            import pathlib

            import tiles

            return pathlib.Path("level.txt").read_text(), tiles.KIND, os.environ["A"]

    actor = Actor.remote()
    assert ray.get(actor.look.remote(), timeout=120) == ("#.#", 7, "b")


def test_a_bad_runtime_env_is_a_config_error(cluster, tmp_path):
    with pytest.raises(ConfigError, match="absent"):
        upload_runtime_env({"working_dir": f"{tmp_path}/absent"})
    with pytest.raises(ConfigError, match="Ray refuses the runtime_env"):
        upload_runtime_env({"env_vars": ["A"]})
