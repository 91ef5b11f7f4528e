"""Opening a folder for a collection or a recording, and the checks that keep a resume's rows the same."""

import os
import secrets
from collections.abc import Mapping

from stepstream.config.fingerprint import changes
from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.format.manifest import MANIFEST, PART_NAME, Built, Manifest, Origin
from stepstream.datasets.format.store import DRAFT_PREFIX, Store
from stepstream.datasets.write.assignments import Destination
from stepstream.errors import ConfigError
from stepstream_proto.spec import Spec
from stepstream_workers.loading.job import JAX_SETTINGS

_FIXES = {
    "collect": "resume with what it was collected with, or choose another --out",
    "record": "resume with what it was recorded with, or choose another record.dir",
}


def find_resumable(
    store: Store, origin: Origin, settings: Mapping[str, object], *, resume: bool
) -> Catalog | None:
    """The dataset of that origin to carry on with, or None for an empty folder. Anything else is refused."""
    kind, option = ("collection", "folder") if origin == "collect" else ("recording", "record.dir")
    if not (names := store.names()):
        return None
    if MANIFEST not in names and any(map(PART_NAME.fullmatch, names)):
        raise ConfigError(
            f"{store.label} has a dataset's parts but not its {MANIFEST}, which alone says how they were "
            f"made; restore that file, or choose another {option}"
        )
    if MANIFEST not in names or (catalog := Catalog.of(store)).manifest.origin != origin:
        what = f"its dataset was not made by {origin}" if MANIFEST in names else f"it has {names[0]!r}"
        raise ConfigError(
            f"{store.label} is not empty ({what}), and holds no {kind} to --resume; "
            f"choose an empty or new {option}"
        )
    if (
        origin == "record" and names == [MANIFEST] and not catalog.manifest.parts
    ):  # a start that failed left it
        os.unlink(store.path(MANIFEST))
        return None
    if not resume:
        raise ConfigError(
            f"{store.label} is not empty: it already holds a {kind}. Add --resume (resume=True) to carry on "
            f"with it, or choose another {option}"
        )
    check_settings(catalog.manifest, settings, store.label)
    # A collection makes its missing parts again.
    catalog.raise_if_any([fault for fault in catalog.faults if origin == "record" or not fault.is_missing])
    return catalog


def mark_destination(store: Store, part_steps: int | None) -> Destination:
    """Clears away the drafts of earlier runs, and writes the file by which workers know the folder."""
    store.remove_drafts()
    with store.writing():
        store.write(marker := f"{DRAFT_PREFIX}marker-{secrets.token_hex(8)}", [b"\n"], "marker")
    store.marker = marker
    return Destination(store.location, marker, part_steps)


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
    names = "frame", "act", "reward", "info", "extras", "policy_state", "action_space", "impl"
    differences = Spec.from_data(built.spec).differences(Spec.from_data(manifest.spec), names)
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
