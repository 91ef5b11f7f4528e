"""Exports a dataset's whole episodes to Minari's local store, one at a time."""

from __future__ import annotations

import importlib
import itertools
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stepstream.datasets.read.dataset import Dataset, Stacking
from stepstream.datasets.read.episodes import Episode
from stepstream.datasets.write.outside_episodes import widest_space
from stepstream.support.logs import log
from stepstream_proto import tree
from stepstream_proto.spaces import Dict, Discrete, Space, Tuple
from stepstream_proto.spec import ArraySpec
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import gymnasium
    from gymnasium.envs.registration import EnvSpec
    from minari.data_collector import EpisodeBuffer

ORIGIN = "stepstream"
"""The entry of Minari's metadata from which an import learns how the observations were stacked."""
SOURCE = "minari"
"""The setting in which an imported dataset keeps Minari's JSON of its spaces and its environment."""
OWN_INFOS = "info", "extras", "policy_version"
"""The fields of an Episode that an export puts in Minari's `infos`."""
_ID = re.compile(r"(?:[-\w]{2,}/)*[-\w]+-v\d+")


class Exported(NamedTuple):
    """The result of `export_minari`."""

    path: str
    episodes: int
    steps: int


def load_minari(doing: str) -> ModuleType:
    """Imports Minari. Raises ValueError if the extra is not installed."""
    try:
        import h5py  # noqa: F401

        return importlib.import_module("minari")
    except ImportError as error:
        raise ValueError(
            f'{doing} needs {error.name}; in stepstream\'s folder, run: pip install ".[minari]"'
        ) from None


def export_minari(
    dataset: Dataset,
    dataset_id: str,
    *,
    max_episodes: int | None = None,
    report: Callable[[int], None] = lambda episodes: None,
) -> Exported:
    """Writes to where Minari looks: MINARI_DATASETS_PATH, or its default. A failed export leaves nothing."""
    minari = load_minari("exporting")
    from minari.storage.datasets_root_dir import get_dataset_path

    if not _ID.fullmatch(dataset_id):
        raise ValueError(
            f"{dataset_id!r} is not a Minari id; write (namespace/)name-vN, as in cartpole/random-v0"
        )
    if max_episodes is not None and max_episodes < 1:
        raise ValueError(f"cannot export {max_episodes} episodes; ask for 1 or more")
    if not dataset.n_episodes:
        raise ValueError(
            f"no episode in {dataset.path} has ended, and Minari takes whole ones; collect more steps"
        )
    folder = Path(get_dataset_path(dataset_id))
    if folder.exists():
        raise ValueError(
            f"Minari already has {dataset_id}, in {folder}; choose another version, or delete it"
        )

    def buffers() -> Iterator[EpisodeBuffer]:
        for count, episode in enumerate(itertools.islice(dataset.episodes(), max_episodes), 1):
            yield _buffer(episode)
            report(count)

    spec, env = dataset.spec, _environment(dataset)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"minari\b")  # about an author and a link, which we lack
            exported = minari.create_dataset_from_buffers(
                dataset_id,
                buffers(),
                env=env,
                observation_space=env.observation_space,
                action_space=env.action_space,
                algorithm_name=str(dataset.manifest.settings.get("policy.id")),
                description=f"Collected by stepstream from {dataset.manifest.settings.get('env.id')}.",
                data_format="hdf5",  # the others take quadratic time
                jpeg_encoding=False,
            )
        origin = {
            "stacking": Stacking(spec.n_frames, spec.padding, spec.layout, spec.stack_keys)._asdict(),
            "frames": [[path, leaf.shape] for path, leaf in tree.items(_plain(spec.frame))],
            "knows_space": dataset.knows_action_space,
        }
        exported.storage.update_metadata({ORIGIN: origin})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Exported(str(folder), int(exported.total_episodes), int(exported.total_steps))


def _environment(dataset: Dataset) -> gymnasium.Env:
    """An Env that only describes the episodes: their spaces, and the `spec` of what made them.

    Both are the source's own where its observations are those exported, and so neither stacked nor wrapped.
    Otherwise there is no `spec`, and observations are bounded only by their dtypes.
    """
    import gymnasium

    env, source = gymnasium.Env(), _source(dataset)
    env.observation_space = _gymnasium_space(widest_space(_plain(dataset.spec.obs)), rename=str)
    env.action_space = _gymnasium_space(dataset.spec.action_space, rename=_group)
    if source and _shapes(*source[1:]) == _shapes(env.observation_space, env.action_space):
        env.spec, env.observation_space, env.action_space = source
    return env


def _source(dataset: Dataset) -> tuple[EnvSpec | None, gymnasium.Space, gymnasium.Space] | None:
    """The spec and spaces of the Gymnasium environment that made the steps, if they are known.

    It imports nothing that the dataset names, so it makes only an environment that is registered already.
    """
    import gymnasium
    from gymnasium.envs.registration import EnvSpec
    from minari.serialization import deserialize_space

    if isinstance(kept := dataset.manifest.settings.get(SOURCE), list):
        return kept[0] and EnvSpec.from_json(kept[0]), deserialize_space(kept[1]), deserialize_space(kept[2])
    settings = dataset.config.get("env", {})
    suite, _, name = str(settings.get("id")).partition("/")
    if (
        suite != "gymnasium"
        or name not in gymnasium.registry
        or settings["wrappers"]
        or settings["obs_to_array"]
    ):
        return None
    try:
        with gymnasium.make(
            name, **{"max_episode_steps": settings["max_episode_steps"]} | settings["kwargs"]
        ) as env:
            return env.spec, env.observation_space, env.action_space
    except (gymnasium.error.Error, ImportError) as error:
        log.warning("the export has no environment to recover, as %s cannot be made here: %s", name, error)
        return None


def _shapes(*spaces: gymnasium.Space) -> list[tuple[tree.Path, tuple[int, ...]]]:
    """The path and shape of each array in the values of those spaces."""
    return [(path, np.shape(leaf)) for path, leaf in tree.items([space.sample() for space in spaces])]


def _buffer(episode: Episode) -> EpisodeBuffer:
    from minari.data_collector import EpisodeBuffer

    infos = {name: _plain(getattr(episode, name), tuples=False) for name in OWN_INFOS}
    return EpisodeBuffer(
        observations=_plain(episode.obs),
        actions=_plain(episode.act),
        rewards=episode.reward,
        terminations=episode.is_terminated,
        truncations=episode.is_truncated,
        infos={name: values for name, values in infos.items() if _holds_any(values)},
    )


def _plain(node: Tree, *, tuples: bool = True) -> Tree:
    """The tree in dicts, tuples and the dtypes that HDF5 has. A slash in a key would make a group there."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        node = dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple):
        if tuples:
            return tuple(_plain(item) for item in node if _holds_any(item))
        node = dict(enumerate(node))
    if isinstance(node, dict):
        kept = {str(key): item for key, item in node.items() if _holds_any(item)}
        return {_group(k): _plain(v, tuples=tuples) for k, v in kept.items()}
    if node is None or node.dtype.kind in "biu" or node.dtype.name in ("float16", "float32", "float64"):
        return node
    return (
        ArraySpec(node.shape, np.dtype(np.float32))
        if isinstance(node, ArraySpec)
        else node.astype(np.float32)
    )


def _group(key: str) -> str:
    return key.replace("%", "%25").replace("/", "%2F")


def _holds_any(node: Tree) -> bool:
    """Whether it has any values. HDF5 cannot store an empty array in chunks, so those are left out."""
    return any(leaf.size for leaf in tree.leaves(node))


def _gymnasium_space(space: Space, rename: Callable[[str], str]) -> gymnasium.Space:
    """The same space as one of Gymnasium's, with the keys of its Dicts renamed."""
    from gymnasium import spaces

    if isinstance(space, Dict):
        return spaces.Dict(
            {rename(key): _gymnasium_space(each, rename) for key, each in space.spaces.items()}
        )
    if isinstance(space, Tuple):
        return spaces.Tuple([_gymnasium_space(each, rename) for each in space.spaces])
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n)
    low, high = _plain(space.low), _plain(space.high)
    return spaces.Box(low, high, space.shape, low.dtype)
