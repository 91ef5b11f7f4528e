"""Imports a dataset from Minari's local store, an episode at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from stepstream.datasets.format.store import Location
from stepstream.datasets.minari.to_minari import ORIGIN, load_minari
from stepstream.datasets.read.dataset import Dataset
from stepstream.datasets.write.writing import write_dataset
from stepstream_proto import tree
from stepstream_proto.spaces import Dict, Space, Tuple, as_space
from stepstream_proto.spec import channels
from stepstream_proto.tree import Path, Tree

if TYPE_CHECKING:
    from minari import MinariDataset

log = logging.getLogger("stepstream")


def import_minari(dataset_id: str, out: Location) -> Dataset:
    """Reads from where Minari looks: MINARI_DATASETS_PATH, or its default. It downloads nothing."""
    minari = load_minari("importing")
    try:
        source = minari.load_dataset(dataset_id)
    except FileNotFoundError:
        known = ", ".join(list(minari.list_local_datasets())[:10]) or "none"
        raise ValueError(
            f"Minari has no {dataset_id!r} on this machine (it has {known}); fetch it with `minari download`"
        ) from None
    origin = source.storage.metadata.get(ORIGIN, {})
    space = _unescaped_space(as_space(source.action_space)) if origin.get("knows_space", True) else None
    episodes, stacking = _episodes(source, origin), origin.get("stacking", {})
    return write_dataset(out, episodes, action_space=space, source=f"Minari's {dataset_id}", **stacking)


def _episodes(source: MinariDataset, origin: Mapping[str, Tree]) -> Iterator[dict[str, Tree]]:
    unfinished, left_out, first_infos = 0, set[str](), None
    for episode in source.iterate_episodes():
        truncated = np.array(episode.truncations)
        if len(truncated) and not (truncated[-1] or episode.terminations[-1]):
            truncated[-1], unfinished = True, unfinished + 1
        infos = _step_infos(_unescaped(episode.infos or {}), len(truncated), left_out)
        first_infos = infos if first_infos is None else first_infos
        infos = _like_first(infos, first_infos, len(truncated), left_out)
        is_ours = infos and infos.keys() <= {"info", "extras"}  # as `export` writes them
        obs = _newest_frames(episode.observations, origin) if origin else episode.observations
        yield {
            "obs": _without_text(_unescaped(obs), left_out),
            "act": _unescaped(episode.actions),
            "reward": episode.rewards,
            "is_terminated": episode.terminations,
            "is_truncated": truncated,
            **(infos if is_ours else {"info": infos}),
        }
    if unfinished:
        log.warning("%d episodes had no flag at their last step, and are marked as truncated", unfinished)
    if left_out:
        message = "left out what is not a number for each step, or is not in the first episode: %s"
        log.warning(message, ", ".join(sorted(left_out)))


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


def _without_text(obs: Tree, left_out: set[str], path: Path = ("obs",)) -> Tree:
    """Minari gives the values of a Text space as a list."""
    if not isinstance(obs, Mapping):
        return obs
    left_out.update(".".join((*path, key)) for key, value in obs.items() if isinstance(value, list))
    kept = {key: value for key, value in obs.items() if not isinstance(value, list)}
    return {key: _without_text(value, left_out, (*path, key)) for key, value in kept.items()}


def _like_first(infos: Tree, first: Tree, steps: int, left_out: set[str], path: Path = ()) -> Tree:
    """With the first episode's entries and no others. One that this episode lacks is zero."""
    if not isinstance(first, Mapping):
        return np.zeros((steps, *first.shape[1:]), first.dtype) if infos is None else infos
    infos = infos if isinstance(infos, Mapping) else {}
    left_out.update(".".join((*path, key)) for key in infos.keys() - first.keys())
    return {
        key: _like_first(infos.get(key), own, steps, left_out, (*path, key)) for key, own in first.items()
    }


def _step_infos(
    infos: Mapping[str, Tree], steps: int, left_out: set[str], path: Path = ()
) -> dict[str, Tree]:
    """The entries that have a value for each step. Minari's collector puts the reset's before those."""
    kept: dict[str, Tree] = {}
    for key, value in infos.items():
        if isinstance(value, Mapping):
            kept[key] = _step_infos(value, steps, left_out, (*path, key))
        elif (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "biuf"
            and value.shape[:1] in ((steps,), (steps + 1,))
        ):
            kept[key] = value[len(value) - steps :]
        else:
            left_out.add(".".join((*path, key)))
    return kept


def _unescaped(node: Tree) -> Tree:
    """With the slashes that `export` took out of keys."""
    if isinstance(node, Mapping):
        return {_key(key): _unescaped(value) for key, value in node.items()}
    return tuple(map(_unescaped, node)) if isinstance(node, tuple) else node


def _unescaped_space(space: Space) -> Space:
    if isinstance(space, Dict):
        return Dict({_key(name): _unescaped_space(member) for name, member in space.spaces.items()})
    return Tuple(map(_unescaped_space, space.spaces)) if isinstance(space, Tuple) else space


def _key(name: str) -> str:
    return name.replace("%2F", "/").replace("%25", "%")
