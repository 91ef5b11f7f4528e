"""Which entries of an environment's `info` are stored with each step, and which only at an episode's end."""

from __future__ import annotations

import fnmatch
from collections.abc import Container

from stepstream_proto import tree
from stepstream_proto.last_info import small_entries
from stepstream_proto.spec import Spec
from stepstream_proto.static import is_numeric
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import nearest
from stepstream_workers.loading.job import Job, JobError


def split_info(info: Tree, job: Job, optional: Container[str] = ()) -> tuple[Tree, Tree]:
    """The entries for every step, and those for an episode's last, or None if there are none of these.

    Every step gets the entries that `env.info` names, or without it all whose names are not `optional`.
    A resumed job also keeps those that its checkpoint has.
    """
    stored: Tree
    if not isinstance(info, dict):
        if job.info:
            raise JobError(f"env.info names entries, but info is a {type(info).__name__}; make it a dict")
        stored, rest = (info, {}) if job.info is None else ({}, info)
    else:
        before = Spec.from_data(dict(job.resumed_spec)).info if job.resumed_spec else ()
        own = {name for name in info if name not in optional or name in before}
        chosen = own if job.info is None else _named(info, job)
        stored = {name: entry for name, entry in info.items() if name in chosen}
        rest = {name: entry for name, entry in info.items() if name not in chosen and _is_numbers(entry)}
    if job.is_eval:  # whose episodes may be cut at any step
        return small_entries(stored | rest if isinstance(info, dict) else info), None
    rest = small_entries(rest)
    return stored, rest if job.keeps_end_info and tree.leaves(rest) else None


def _named(info: dict[str, Tree], job: Job) -> set[str]:
    chosen = set()
    for pattern in job.info or ():
        found = [pattern] if pattern in info else [k for k in info if fnmatch.fnmatchcase(str(k), pattern)]
        if not found:
            raise JobError(
                f"env.info: the environment's info has no {pattern!r}; {nearest(pattern, map(str, info))}"
            )
        chosen.update(found)
    return chosen


def _is_numbers(entry: Tree) -> bool:
    return all(map(is_numeric, tree.leaves(entry)))
