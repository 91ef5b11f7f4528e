"""Pixels from JaxMARL's visualisers, of which each family of games has its own."""

from __future__ import annotations

import contextlib
import functools
import io
from typing import Any

import jax
import numpy as np
from jaxmarl import environments as games

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import EnvState
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.figures import figure_pixels


def draw(game: games.MultiAgentEnv, state: EnvState) -> Array:
    """A picture, `uint8[height, width, 3]`. The visualisers import pyplot, so a worker leaves them out."""
    if isinstance(game, games.HeuristicEnemySMAX | games.LearnedPolicyEnemySMAX):
        inner = next(value for value in vars(game).values() if isinstance(value, games.SMAX))
        return draw(inner, state.state)
    if isinstance(game, games.SimpleMPE):
        from jaxmarl.environments.mpe import MPEVisualizer

        with contextlib.redirect_stdout(io.StringIO()):  # it prints for each picture
            return figure_pixels(MPEVisualizer(game, [state]).fig, close=True)
    if isinstance(game, games.SMAX):
        axes, shots = _axes(), dict(zip(game.agents, state.prev_attack_actions, strict=True))
        game.init_render(axes, (None, state, shots), 0, int(state.step)).remove()  # a copy of the figure
        return figure_pixels(axes.figure)
    if isinstance(game, games.JaxNav):
        game.init_render(axes := _axes(), state, lidar=False)
        return figure_pixels(axes.figure)
    if isinstance(game, games.Overcooked):
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        visualizer = OvercookedVisualizer()
        visualizer.render(game.agent_view_size, state, highlight=False)
        return figure_pixels(visualizer.window.fig, close=True)
    if isinstance(game, games.OvercookedV2):
        return np.asarray(_kitchens()(jax.tree.map(lambda leaf: leaf[None], state))[0], np.uint8)
    drawn = game.render(state) if hasattr(game, "render") else None
    if drawn is None:
        raise JobError(
            f"JaxMARL has no picture of {type(game).__name__}, so there is nothing to draw; give the game a "
            "method render(state) that returns uint8[height, width, 3]"
        )
    return np.asarray(drawn, np.uint8)[..., :3]


@functools.cache
def _kitchens() -> Any:
    """Overcooked V2's renderer, which is compiled for each visualiser."""
    from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

    return OvercookedV2Visualizer().render_sequence


def _axes() -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(4.8, 4.8)).add_subplot()
