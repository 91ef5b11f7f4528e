"""The errors that stepstream raises, beside `ValueError` for a bad argument and `TimeoutError` for a wait."""


class ConfigError(ValueError):
    """A setting is wrong. The message names the key, the value, the rule and the fix."""


class DatasetError(ValueError):
    """The folder holds no dataset, or a damaged one. The message names the file."""


class ServiceError(RuntimeError):
    """The service failed. Where an actor raised, the message carries its traceback."""


class ServiceStopped(ServiceError):
    """The service has ended, so the call can never succeed."""


class ClusterError(ServiceError):
    """Ray cannot be reached or used."""


class RuntimeEnvError(ConfigError, ServiceError):
    """Ray cannot set up the config's `runtime_env`."""


class WriteFailed(OSError):
    """A dataset cannot be written. The message says where, why, and what to do."""

    is_transient = False
    """Whether the cause may pass by itself, so that a new worker can carry on."""
