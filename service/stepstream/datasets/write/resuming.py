"""The checks that keep a resumed dataset's rows the same."""

from collections.abc import Mapping

from stepstream.config.fingerprint import changes
from stepstream.datasets.format.manifest import Built, Manifest
from stepstream.errors import ConfigError
from stepstream_proto import tree
from stepstream_proto.spec import Spec
from stepstream_workers.loading.job import JAX_SETTINGS

_FIXES = {
    "collect": "resume with what it was collected with, or choose another --out",
    "record": "resume with what it was recorded with, or choose another record.dir",
}


def check_settings(manifest: Manifest, settings: Mapping[str, object], label: str) -> None:
    """Refuses to resume a dataset that was collected with another fingerprint."""
    unknown = (manifest.settings.keys() ^ settings.keys()) & set(JAX_SETTINGS)
    if manifest.origin == "record":
        unknown.add("seed")  # a service that begins afresh needs another
    before, now = (
        {k: v for k, v in side.items() if k not in unknown} for side in (manifest.settings, settings)
    )
    if changed := changes(before, now):
        names = {"workers.count": "workers.max_count"} if manifest.origin == "record" else {}
        listed = "; ".join(f"{names.get(key, key)} is {new}, but was {old}" for key, new, old in changed)
        raise ConfigError(
            f"cannot resume {label}: {listed}. To keep its rows the same, {_FIXES[manifest.origin]}"
        )


def check_built(manifest: Manifest, built: Built, label: str) -> None:
    """Refuses a worker that built other shapes or parameters, as when the code behind an id has changed."""
    found, kept = Spec.from_data(built.spec), Spec.from_data(manifest.spec)
    differences = [
        f"{name} is {getattr(found, name)}, but was {getattr(kept, name)}"
        for name in ("frame", "act", "reward", "info", "extras", "policy_state", "action_space")
        if tree.items(getattr(found, name)) != tree.items(getattr(kept, name))
    ]
    for what, new, old in (
        ("the policy's weights", built.weights_sha256, manifest.weights_sha256),
        ("the environment's params", built.env_params_sha256, manifest.env_params_sha256),
    ):
        if new != old and manifest.origin == "collect":  # a service's change as it runs
            differences.append(f"{what} have sha256 {new[:16]}, but had {old[:16]}")
    if differences:
        raise ConfigError(
            f"a worker does not match {label}: {'; '.join(differences)}. The factories must build the same "
            f"on every worker and in every run; {_FIXES[manifest.origin]}"
        )
