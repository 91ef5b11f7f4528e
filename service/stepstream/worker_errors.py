"""How an error in a worker is put to the user."""

import traceback

from stepstream.errors import ConfigError, ServiceError
from stepstream_workers.device import DeviceError

_DEVICE_SIDE = ("stepstream_workers.", "stepstream_proto.")


def for_the_user(error: BaseException, worker: int) -> ConfigError | ServiceError:
    """One of stepstream's own refusals stays short. Anything else keeps its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and frames[-1].f_globals.get("__name__", "").startswith(_DEVICE_SIDE)
    if isinstance(error, ConfigError | DeviceError) or (isinstance(error, ValueError) and is_ours):
        return ConfigError(str(error))
    return ServiceError(f"worker {worker} raised:\n{''.join(traceback.format_exception(error)).rstrip()}")
