"""`layout: channels`: the learner's kernel, the policy's stack and NumPy agree."""

import numpy as np
import pytest

from stepstream.replay.sampling.channels import interleave
from stepstream_proto.spec import ArraySpec, stack_shape
from stepstream_proto.stacks import _frames_last
from stepstream_workers.envs import Stacker


@pytest.mark.parametrize(
    ("shape", "stacked"),
    [((), (4,)), ((5,), (20,)), ((9, 7), (9, 7, 4)), ((2, 5, 3), (2, 5, 12)), ((2, 2, 1), (2, 2, 4))],
)
def test_frames_go_along_the_last_axis_oldest_first(shape, stacked):
    frames = np.random.default_rng(0).integers(0, 255, (6, 4, *shape), np.uint8)
    join = np.stack if len(shape) in (0, 2) else np.concatenate
    wanted = join(list(frames.swapaxes(0, 1)), axis=-1)
    assert wanted.shape[1:] == stack_shape(shape, 4, "channels") == stacked
    np.testing.assert_array_equal(Stacker(4, layout="channels").view(frames[0]), wanted[0])
    np.testing.assert_array_equal(_frames_last(frames[None]).reshape(wanted.shape), wanted)
    interleave(frames := frames.reshape(wanted.shape), ArraySpec(shape, frames.dtype), 4)
    np.testing.assert_array_equal(frames, wanted)
