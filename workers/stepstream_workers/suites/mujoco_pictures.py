"""A pose, drawn by MuJoCo as Brax and Playground draw it, but fast enough without a GPU.

Their `render` opens an OpenGL context in each call. This keeps one, and leaves out shadows and reflections.
"""

from __future__ import annotations

import atexit
import functools

import mujoco
import numpy as np

from stepstream_proto.codec import Array
from stepstream_workers.loading.job import JobError

FREE_CAMERA = -1


def draw(model: mujoco.MjModel, qpos: Array, qvel: Array, pose: object, camera: int = FREE_CAMERA) -> Array:
    """A picture, `uint8[240, 320, 3]`, from the model's camera named `track`, or else from `camera`.

    `pose` may have `mocap_pos` and `mocap_quat`.
    """
    renderer, data = _renderer(model), mujoco.MjData(model)
    data.qpos, data.qvel = qpos, qvel
    if hasattr(pose, "mocap_pos") and hasattr(pose, "mocap_quat"):
        data.mocap_pos, data.mocap_quat = pose.mocap_pos, pose.mocap_quat
    mujoco.mj_forward(model, data)
    cameras = [model.camera(index).name for index in range(model.ncam)]
    renderer.update_scene(data, camera="track" if "track" in cameras else camera)
    for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
        renderer.scene.flags[flag] = False
    return np.asarray(renderer.render())


@functools.cache
def _renderer(model: mujoco.MjModel) -> mujoco.Renderer:
    try:
        renderer = mujoco.Renderer(model)
    except Exception as error:  # each OpenGL backend has errors of its own
        raise JobError(
            f"MuJoCo, which draws this task, found no working OpenGL ({type(error).__name__}: {error}); "
            "install EGL (apt install libegl1 libgl1-mesa-dri) and set MUJOCO_GL=egl, "
            "or OSMesa (apt install libosmesa6) and set MUJOCO_GL=osmesa"
        ) from error
    atexit.register(renderer.close)  # before OpenGL itself is shut down
    return renderer
