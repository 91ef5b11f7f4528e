"""The package of each suite, and whether it is as new as stepstream's extra of that name asks."""

from __future__ import annotations

import contextlib

from stepstream_workers.loading.job import JobError

_PACKAGES = {"ale": "ale_py", "playground": "mujoco_playground"}


def package_name(suite: str) -> str:
    """What a suite is imported as, which for most is its own name."""
    return _PACKAGES.get(suite, suite)


def package_of(definition: object) -> str:
    """The top-level package that defines a class or function."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def install_command(suite: str) -> str:
    """The command that installs a suite, in stepstream's folder."""
    return f'pip install ".[{suite}]"'


def check_version(suite: str) -> None:
    """Raises JobError for a suite that is too old. One that is too new may work, so it passes."""
    from importlib import metadata  # slow to import, and of no use to a built-in environment

    from packaging.requirements import Requirement

    # Either may run from a folder, and have no version to read.
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in map(Requirement, metadata.requires("stepstream") or ()):
            in_extra = requirement.marker is not None and requirement.marker.evaluate({"extra": suite})
            if in_extra and requirement.name.partition("-")[0] == suite:  # as in myriad-jax and ale-py
                installed = metadata.version(requirement.name)
                lower_bounds = [bound for bound in requirement.specifier if bound.operator in (">", ">=")]
                if not all(bound.contains(installed, prereleases=True) for bound in lower_bounds):
                    needed = ",".join(sorted(map(str, requirement.specifier), reverse=True))
                    raise JobError(
                        f"{requirement.name} {installed} is too old: stepstream needs {requirement.name}"
                        f"{needed}; in stepstream's folder, run: {install_command(suite)}"
                    )
