"""A worker reports a broken rule in one line, and any other error with its traceback."""

import re

import numpy as np
import pytest

from stepstream import ConfigError, Policy, ServiceError
from stepstream.control.producer import explain
from stepstream_proto.params import encode_params
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import make_env
from stepstream_workers.loading.job import Job


def reported(**job):
    with pytest.raises(ValueError) as raised:
        Unroll(Job(**job))
    return explain(raised.value, 3)


def acting(act):
    return lambda env, key: Policy(lambda *_: act())


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"policy": acting(lambda: (0.5, None, {}))}, "return an integer"),
        ({"policy": acting(lambda: (0, None, {"z": np.complex64(1)}))}, "complex values"),
        ({"env": lambda: make_env()._replace(get_action_space=lambda _: "left")}, "is not supported"),
        ({"weights": encode_params({"w": np.zeros(2)}).tobytes()}, "policy.weights"),
    ],
)
def test_a_broken_rule_is_one_line(job, message):
    error = reported(**job)
    assert type(error) is ConfigError and message in str(error) and "Traceback" not in str(error)


@pytest.mark.parametrize(
    "job",
    [
        {"policy": acting(lambda: int("mine"))},
        {"env": lambda: make_env()._replace(get_action_space=lambda _: int("mine"))},
    ],
)
def test_the_users_own_value_error_keeps_its_traceback(job):
    error = reported(**job)
    assert type(error) is ServiceError and "worker 3 raised" in str(error) and 'int("mine")' in str(error)
    assert set(re.findall(r'File "(.*)"', str(error))) == {__file__}
