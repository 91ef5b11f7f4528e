"""Imports a dataset from Minari's local store, an episode at a time.

Published datasets have flaws that `write_dataset` refuses, so each is mended here, counted and reported.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from stepstream.datasets.format.store import Location
from stepstream.datasets.minari.to_minari import ORIGIN, OWN_INFOS, SOURCE, load_minari
from stepstream.datasets.read.dataset import Dataset, Stacking
from stepstream.datasets.write.writing import write_episodes
from stepstream.support.logs import log
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.spaces import Dict, Space, Tuple, as_space
from stepstream_proto.spec import ArraySpec, channels
from stepstream_proto.tree import Path, Tree

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def import_minari(dataset_id: str, out: Location) -> Dataset:
    """Reads from where Minari looks: MINARI_DATASETS_PATH, or its default. It downloads nothing."""
    minari = load_minari("importing")
    from minari.serialization import serialize_space

    try:
        source = minari.load_dataset(dataset_id)
    except FileNotFoundError:
        known = ", ".join(list(minari.list_local_datasets())[:10]) or "none"
        raise ValueError(
            f"Minari has no {dataset_id!r} on this machine (it has {known}); fetch it with `minari download`"
        ) from None
    origin = source.storage.metadata.get(ORIGIN, {})
    space = _unescaped_space(as_space(source.action_space)) if origin.get("knows_space", True) else None
    spaces = map(serialize_space, (source.observation_space, source.action_space))
    settings: dict[str, object] = {
        "env.id": f"Minari's {dataset_id}",
        SOURCE: [source.storage.metadata.get("env_spec"), *spaces],
    }
    stacking = Stacking(**origin.get("stacking", {}))
    return write_episodes(out, _episodes(source, origin), space, settings, stacking)


def _episodes(source: MinariDataset, origin: Mapping[str, Tree]) -> Iterator[dict[str, Tree]]:
    """The episodes, as `write_dataset` takes them."""
    mended, left_out = collections.Counter[str](), set[str]()
    kinds = _info_kinds(source, left_out)
    for episode in source.iterate_episodes():
        steps = len(episode.rewards)
        found = dict(_step_infos(episode, left_out))
        infos: dict[str, Tree] = {}
        for path, kind in kinds.items():
            node = functools.reduce(lambda parent, key: parent.setdefault(key, {}), path[:-1], infos)
            node[path[-1]] = np.zeros((steps, *kind.shape), kind.dtype)
            node[path[-1]][...] = found.get(path, 0)
        obs = _newest_frames(episode.observations, origin) if origin else episode.observations
        by_step = {
            "act": _arrays(episode.actions, left_out, ("act",)),
            "reward": episode.rewards,
            "is_terminated": np.array(episode.terminations, bool),
            "is_truncated": np.array(episode.truncations, bool),
            **(infos if infos and infos.keys() <= {*OWN_INFOS} else {"info": infos}),  # as `export` has them
        }
        yield from _whole_episodes(_arrays(obs, left_out, ("obs",)), by_step, mended)
    for flaw, count in mended.items():
        log.warning("%d episodes %s", count, flaw)
    if left_out:
        log.warning(
            "left out what is not numbers of one shape for each step: %s", ", ".join(sorted(left_out))
        )


def _whole_episodes(
    obs: Tree, by_step: dict[str, Tree], mended: collections.Counter[str]
) -> Iterator[dict[str, Tree]]:
    """One of Minari's episodes, as some that each have a final observation, and a flag only at the end."""
    terminated, truncated, steps = by_step["is_terminated"], by_step["is_truncated"], len(by_step["reward"])
    if steps and {len(leaf) for leaf in tree.leaves(obs)} == {steps}:
        if terminated[-1]:  # nothing bootstraps from it, and the last reward may be the only one
            mended["terminated with no final observation, and repeat the one before"] += 1
            obs = tree.map_leaves(lambda leaf: np.concatenate([leaf, leaf[-1:]]), obs)
        else:
            mended["had no final observation, and are truncated a step earlier"] += 1
            steps -= 1
            truncated[:steps][-1:] = ~terminated[:steps][-1:]
    if steps and not (terminated[steps - 1] or truncated[steps - 1]):
        mended["had no flag at their last step, and are marked as truncated"] += 1
        truncated[steps - 1] = True
    stops = np.flatnonzero((terminated | truncated)[:steps]) + 1
    if len(stops) > 1:
        mended["had a flag before their last step, and are split there"] += 1
    for start, stop in itertools.pairwise([0, *stops]):
        seen = tree.map_leaves(operator.itemgetter(slice(start, stop + 1)), obs)
        yield tree.map_leaves(operator.itemgetter(slice(start, stop)), by_step) | {"obs": seen}


def _info_kinds(source: MinariDataset, left_out: set[str]) -> dict[Path, ArraySpec]:
    """The entries of `infos` that any episode has, each with a dtype that holds all its values."""
    found: dict[Path, set[ArraySpec]] = collections.defaultdict(set)
    for episode in source.iterate_episodes():
        for path, values in _step_infos(episode, left_out):
            found[path].add(ArraySpec(values.shape[1:], values.dtype))
    parents, kinds = {path[:n] for path in found for n in range(len(path))}, {}
    for path, seen in found.items():
        if len(shapes := {each.shape for each in seen}) == 1 and path not in parents:
            kinds[path] = ArraySpec(shapes.pop(), np.result_type(*(each.dtype for each in seen)))
        else:
            left_out.add(".".join(path))
    return kinds


def _step_infos(episode: EpisodeData, left_out: set[str]) -> Iterator[tuple[Path, Array]]:
    """The entries that have numbers for each step. Minari's collector puts the reset's before those."""
    steps = len(episode.rewards)
    for path, value in tree.items(_arrays(episode.infos or {}, left_out, ())):
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if is_numbers and value.shape[:1] in ((steps,), (steps + 1,)):
            yield path, value[len(value) - steps :]
        else:
            left_out.add(".".join(path))


def _newest_frames(obs: Tree, origin: Mapping[str, Tree]) -> Tree:
    """The last frame of each stack that `export` wrote."""
    shapes, frames = {tuple(path): tuple(shape) for path, shape in origin["frames"]}, []
    for path, stacks in tree.items(obs):
        if stacks.shape[1:] == (shape := shapes[path]):
            frames.append(stacks)
        elif origin["stacking"]["layout"] == "channels":
            frames.append(stacks[..., -channels(shape) :].reshape(len(stacks), *shape))
        else:
            frames.append(stacks.reshape(len(stacks), -1, *shape)[:, -1])
    return tree.flatten(obs)[1].unflatten(frames)


def _arrays(node: Tree, left_out: set[str], path: Path) -> Tree:
    """The tree with the slashes that `export` took out of keys, and without Text, which comes as lists."""
    if isinstance(node, tuple):
        return tuple(_arrays(item, left_out, (*path, str(index))) for index, item in enumerate(node))
    if not isinstance(node, Mapping):
        return node
    left_out.update(".".join((*path, _key(key))) for key, value in node.items() if isinstance(value, list))
    kept = {_key(key): value for key, value in node.items() if not isinstance(value, list)}
    return {key: _arrays(value, left_out, (*path, key)) for key, value in kept.items()}


def _unescaped_space(space: Space) -> Space:
    if isinstance(space, Dict):
        return Dict({_key(name): _unescaped_space(member) for name, member in space.spaces.items()})
    return Tuple(map(_unescaped_space, space.spaces)) if isinstance(space, Tuple) else space


def _key(name: str) -> str:
    return name.replace("%2F", "/").replace("%25", "%")
