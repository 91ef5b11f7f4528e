"""`stepstream play`. It needs no cluster and no display."""

from __future__ import annotations

import contextlib
import ctypes.util
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from stepstream.cli.options import ConfigArgument, JsonOption, SetOption, print_result
from stepstream.errors import ConfigError, ServiceError
from stepstream.support.units import by_agent
from stepstream_workers.loading.job import JobError
from stepstream_workers.tracebacks import is_from_user_code, user_traceback

_SLOWEST_FPS, _USUAL_FPS, _SHORTEST_S = 4, 25, 3


def play(
    config: ConfigArgument,
    out: Annotated[str, typer.Option(metavar="FILE.gif", help="Where to write the GIF.")],
    weights: Annotated[str | None, typer.Option(metavar="FILE", help="Sets policy.weights.")] = None,
    settings: SetOption = None,
    max_steps: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many steps. Default: eval.max_steps.")
    ] = None,
    fps: Annotated[
        float | None, typer.Option(min=0.1, max=50, help="Default: 25, or fewer for a short episode.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Play one episode here, and write it as a GIF.

    Frames are at most 480 pixels a side. An episode of over 500 steps shows every second state, or every
    fourth and so on, and always its last.
    """
    from stepstream.config import load_config
    from stepstream.runtime.jobs import job_of
    from stepstream_proto.files import write_atomically

    target = _target(out)
    chosen = [] if weights is None else [f"policy.weights={json.dumps(weights, ensure_ascii=False)}"]
    loaded = load_config(config, [*(settings or ()), *chosen], replay=False)
    job = job_of(loaded)
    _draw_off_screen()
    os.environ["JAX_PLATFORMS"] = "cpu"  # one lane gains nothing from a GPU, which a learner may be using
    from stepstream_workers.gif import encode_gif
    from stepstream_workers.playing import player_of

    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
            player = player_of(job)
            played = player.play(max_steps or loaded.eval.max_steps)
            frames = len(played.states)
            fps = fps or min(max(frames / _SHORTEST_S, _SLOWEST_FPS), _USUAL_FPS)
            write_atomically(target, [encode_gif(player.pictures(played), fps)])
    except Exception as error:  # Without its traceback, the user's own ValueError would pass for a refusal.
        if isinstance(error, JobError | ConfigError) or not is_from_user_code(error):
            raise
        raise ServiceError(f"the environment or the policy raised:\n{user_traceback(error)}") from None
    end = "terminated" if played.terminated else "truncated" if played.truncated else "stopped"
    why = "stopped before its end; see --max-steps" if end == "stopped" else end
    print_result(
        as_json,
        {"return": played.episode_return, "length": played.length, "end": end}
        | ({"agent_returns": played.agent_returns} if played.agent_returns else {})
        | {"path": str(target), "frames": frames, "stride": played.stride},
        [
            f"return {played.episode_return:g}{by_agent(played.agent_returns)}, "
            f"length {played.length} ({why})",
            f"wrote {target}: {frames} frames" + f", one every {played.stride} steps" * (played.stride > 1),
        ],
    )


def _target(out: str) -> Path:
    """Refuses now what could not be written after the episode."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".gif" or path.is_dir():
        raise ValueError(f"--out={out} is not a GIF file; give a name that ends in .gif")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"--out={out} cannot be written: {folder} is not a folder that you may write to")
    return path


def _draw_off_screen() -> None:
    """Matplotlib, pygame and MuJoCo read these as they are imported."""
    os.environ.update(MPLBACKEND="agg", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    if sys.platform == "linux" and "MUJOCO_GL" not in os.environ:
        for backend, library in (("egl", "EGL"), ("osmesa", "OSMesa")):
            if ctypes.util.find_library(library):
                os.environ["MUJOCO_GL"] = backend
                return
