"""What a config points at: ids are checked, and paths made absolute, so that any process can follow them."""

import os
from typing import Any, TypeVar

from stepstream.config.draft import Draft, show
from stepstream.config.parse import Key, dotted
from stepstream.config.schema import Config, Section
from stepstream_workers.ids import Kind, check_id

S = TypeVar("S", bound=Section)


def resolve_references(config: Config, draft: Draft, *, suites: bool) -> Config:
    def checked(id: Any, kind: Kind, *key: str | int) -> Any:
        if not isinstance(id, str):
            return id
        file, _, function = id.rpartition(":")
        if file.endswith(".py"):
            id = f"{_existing_file(file, key, draft)}:{function}"
        try:
            # A runtime_env may bring the workers a suite that is not installed here.
            check_id(id, kind, extras=suites and not config.runtime_env)
        except ValueError as error:
            raise draft.error(key, f"{dotted(key)}: {error}") from None
        return id

    env, policy = config.env, config.policy
    wrappers = tuple(
        _replace(wrapper, id=checked(wrapper.id, "function", "env", "wrappers", index, "id"))
        for index, wrapper in enumerate(env.wrappers)
    )
    return _replace(
        config,
        env=_replace(
            env,
            id=checked(env.id, "env", "env", "id"),
            obs_to_array=checked(env.obs_to_array, "function", "env", "obs_to_array"),
            randomize=checked(env.randomize, "function", "env", "randomize"),
            wrappers=wrappers,
        ),
        policy=_replace(
            policy,
            id=checked(policy.id, "policy", "policy", "id"),
            weights=policy.weights and _existing_file(policy.weights, ("policy", "weights"), draft),
        ),
        replay=_replace(config.replay, prefill=_absolute(config.replay.prefill)),
        checkpoint=_replace(config.checkpoint, dir=_absolute(config.checkpoint.dir)),
    )


def _replace(section: S, **values: Any) -> S:
    """A copy in which the keys left at their defaults still count as unset."""
    return section.model_copy(update={k: v for k, v in values.items() if k in section.model_fields_set})


def _absolute(path: str | None) -> str | None:
    return path if path is None or "://" in path else os.path.abspath(os.path.expanduser(path))


def _existing_file(path: str, key: Key, draft: Draft) -> str:
    origin = draft.origin(key)
    assert origin is not None  # No default names a file.
    places = dict.fromkeys(os.path.join(folder, os.path.expanduser(path)) for folder in origin.folders)
    for place in places:
        if os.path.isfile(place):
            return os.path.realpath(place) if ".." in place else os.path.abspath(place)
    looked = " and ".join(map(show, places))
    raise draft.error(
        key, f"{dotted(key)}: there is no file {show(path)} (looked for {looked}); fix the path"
    )
