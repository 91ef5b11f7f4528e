"""Prioritized level replay: its mazes, its chances, and that it learns."""

import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples/plr.py"


def test_a_mazes_detour_is_what_a_search_finds():
    plr = runpy.run_path(str(SCRIPT))
    mazes, detours = jax.device_get(
        jax.jit(jax.vmap(plr["generate"]))(jax.random.split(jax.random.key(1), 200))
    )
    for walls, start, goal, detour in zip(*mazes, detours, strict=True):
        free, reached, steps = set(map(tuple, np.argwhere(~walls))), {tuple(start)}, 0
        while tuple(goal) not in reached and steps < walls.size:
            reached |= free & {tuple(place + move) for place in reached for move in plr["MOVES"]}
            steps += 1
        assert steps - np.abs(goal - start).sum() == detour
    assert detours.max() >= 4


def test_a_higher_score_or_a_longer_wait_raises_a_levels_chance():
    chances = runpy.run_path(str(SCRIPT))["replay_chances"]
    by_score, by_age = (
        chances(np.array([1, np.inf, 2]), np.ones(3)),
        chances(np.array([3, 2, 1]), np.eye(3)[2]),
    )
    assert by_score.argsort().tolist() == [0, 2, 1] and by_score.sum() == pytest.approx(1)
    assert by_age[2] > by_score[0]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [[], pytest.param(["--uniform"], marks=pytest.mark.long)])
def test_each_sampler_learns_to_solve_held_out_mazes(tmp_path, sampler):
    command = [sys.executable, SCRIPT, "--rounds", "60", *sampler]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert float(done.stdout.split()[-1]) > 0.35
