"""Gymnasium's registry. Its environments run on the host: see `stepstream_workers.host`."""

from __future__ import annotations

import importlib.util

import gymnasium

from stepstream_workers.loading.ids import nearest
from stepstream_workers.loading.job import JobError


def names() -> list[str]:
    """The registered ids, less Atari's, which `ale/` lists."""
    return [
        name for name, spec in gymnasium.registry.items() if not str(spec.entry_point).startswith("ale_py")
    ]


def make(
    name: str, max_episode_steps: int | None = None, render_mode: str | None = None, **kwargs: object
) -> gymnasium.Env:
    """`gymnasium.make`. As there, `package:Name-v0` imports the package first, which registers the name."""
    if render_mode is not None:
        kwargs["render_mode"] = render_mode
    if name.startswith("ALE/") or "NoFrameskip" in name:
        name = f"ale_py:{name}" if ":" not in name and importlib.util.find_spec("ale_py") else name
    try:
        # A worker checks the first steps itself, and the checker's wrapper would slow every later one.
        return gymnasium.make(name, max_episode_steps, **{"disable_env_checker": True} | kwargs)
    except gymnasium.error.UnregisteredEnv:
        raise JobError(
            f"gymnasium has no environment {name!r}; {nearest(name.rpartition(':')[2], gymnasium.registry)} "
            "(For one that a package registers, write gymnasium/PACKAGE:NAME.)"
        ) from None
    except (gymnasium.error.Error, ModuleNotFoundError) as error:  # as for a missing Box2D or MuJoCo
        raise JobError(f"gymnasium/{name}: {error}") from None
    except TypeError as error:
        if not any(repr(key) in str(error) for key in kwargs):
            raise
        raise JobError(f"gymnasium/{name} does not take its env.kwargs: {error}") from None
