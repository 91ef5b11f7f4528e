"""The manifest: a dataset's description of itself, as JSON. Reading it runs nothing that it names."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.store import Store
from stepstream.errors import DatasetError
from stepstream_proto.codec import Array
from stepstream_proto.layout import MAX_AGE, MAX_ENVS
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import MAX_STEPS, MAX_WORKERS

FORMAT_VERSIONS = {"collect": 1, "record": 2, "write": 2}
"""By what made the dataset. A reader of version 1 would take a gap for a missing part."""
NEWEST_VERSION = 3
"""That of any dataset whose spec has one of `_NEWEST_FIELDS`, which an older reader would take for damage."""
_NEWEST_FIELDS = {"stack_keys", "impl"}
MANIFEST = "_manifest.json"
PART_NAME = re.compile(r"part-(\d{5})-(\d{10})\.parquet")
MOST_MANIFEST_BYTES = 128 << 20
"""It has room for about 150,000 parts. Any further ones are described by their sidecars alone."""
_MOST_GROUP_BYTES = 1 << 36
"""Far more than a row group of any dataset takes in memory."""

_OPTIONAL = "agent_returns", "policy_returns", "gap"

Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Origin = Literal["collect", "record", "write"]


class Built(NamedTuple):
    """What a worker's environment and policy turned out to be, once their factories had run."""

    spec: dict[str, object]
    weights_sha256: str
    env_params_sha256: str
    libraries: dict[str, str]
    device: str


class _JsonModel(BaseModel):
    # JSON has no NaN or infinity, so those are written as strings.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Totals(_JsonModel):
    """Statistics of one number from each finished episode: its return, or its length."""

    count: Natural = 0
    sum: float = 0.0
    sum_of_squares: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    @staticmethod
    def of(values: Array) -> Totals:
        wide = values.astype(np.float64)
        with np.errstate(all="ignore"):
            return Totals(
                count=len(wide),
                sum=float(wide.sum()),
                sum_of_squares=float(np.square(wide).sum()),
                min=float(wide.min(initial=math.inf)),
                max=float(wide.max(initial=-math.inf)),
            )

    @staticmethod
    def joined(parts: Iterable[Totals]) -> Totals:
        parts = [Totals(), *parts]
        return Totals(
            count=sum(part.count for part in parts),
            sum=sum(part.sum for part in parts),
            sum_of_squares=sum(part.sum_of_squares for part in parts),
            min=min(part.min for part in parts),
            max=max(part.max for part in parts),
        )

    def describe(self) -> dict[str, float | None]:
        """The mean, deviation and range. A figure is None if it is not finite, or no episode has ended."""
        mean = self.sum / self.count if self.count else math.nan
        variance = self.sum_of_squares / self.count - mean * mean if self.count else math.nan
        figures = {"mean": mean, "std": math.sqrt(max(variance, 0.0)), "min": self.min, "max": self.max}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}


class Gap(_JsonModel):
    """What comes before a recording's part whose lanes do not carry on from the last part's."""

    after: Natural
    """The seq at which the worker's last part stops."""
    lost: Natural
    """The chunks that the service had counted meanwhile, and that the recording lacks."""
    in_episodes: bool
    """Whether lanes go on in episodes that began earlier, rather than with fresh ones."""


class Part(_JsonModel):
    """The record of one Parquet file, which holds `chunks` consecutive chunks of a worker from `seq` on."""

    worker: Natural
    seq: Natural
    chunks: Positive
    group_span: Positive
    """A row group holds this many consecutive steps of every lane; the last may hold fewer."""
    nbytes: Natural
    sha256: str
    opens: str
    closes: str
    """Hashes of the resume state before and after it, which chain a worker's parts together."""
    device: str
    terminated: Natural
    returns: Totals
    """The episodes' returns. Each is the mean over agents, if each has a reward of its own."""
    lengths: Totals
    agent_returns: tuple[Totals, ...] = ()
    """Each agent's returns, unless rewards are scalars. Like the fields below, it is written only if set."""
    policy_returns: dict[str, Totals] = {}
    """The returns of each `policy_version`, if `policy.weights` has several files."""
    gap: Gap | None = None

    @model_serializer(mode="wrap")
    def _written(self, fields_of: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in fields_of(self).items() if value or name not in _OPTIONAL}

    @property
    def name(self) -> str:
        return part_name(self.worker, self.seq)

    @property
    def stop(self) -> int:
        return self.seq + self.chunks


def part_name(worker: int, seq: int) -> str:
    return f"part-{worker:05d}-{seq:010d}.parquet"


class Manifest(_JsonModel):
    """The content of `_manifest.json`: how the dataset was made, its shapes, and its parts."""

    format_version: int = FORMAT_VERSIONS["collect"]
    origin: Origin = "collect"
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)]
    chunks: Positive
    """The chunks that each worker was asked for; unless it was collected, the most that any has reached."""
    complete: bool = False
    config: dict[str, Any]
    settings: dict[str, object]
    """The settings that decide the rows, by dotted key. A resume must repeat them."""
    weights_sha256: str
    env_params_sha256: str
    libraries: dict[str, str]
    columns: dict[str, str]
    """Each column's dtype and shape, for readers other than this one."""
    statistics: dict[str, dict[str, float | list[float]]] = {}
    """Once it is complete: each column's mean, std, min and max. An array's are flat lists."""
    spec: dict[str, object]
    parts: tuple[Part, ...] = ()
    """A collection that was killed may have finished more, which their sidecars describe."""
    fresh_starts: dict[int, Positive] = {}
    """For a recording that was begun more than once: how many services have begun afresh with each seed."""
    checksum: str | None = None
    """The SHA-256 of the fields that decide what is read. The first release wrote none.

    Such a manifest is checked against its parts, which misses an edit of `chunks`, `replay.sequence.length`,
    the action space, or a container's kind or name. A resume adds the checksum.
    """

    @staticmethod
    def new(
        origin: Origin,
        config: dict[str, object],
        settings: dict[str, object],
        built: Built,
        workers: int,
        chunks: int,
    ) -> Manifest:
        return Manifest(
            format_version=NEWEST_VERSION if _NEWEST_FIELDS & set(built.spec) else FORMAT_VERSIONS[origin],
            origin=origin,
            workers=workers,
            chunks=chunks,
            config=config,
            settings=settings,
            weights_sha256=built.weights_sha256,
            env_params_sha256=built.env_params_sha256,
            libraries=built.libraries,
            columns=Columns(Spec.from_data(built.spec)).describe(),
            spec=built.spec,
        )

    @property
    def sequence(self) -> dict[str, int] | None:
        """The `length` and `period` of the config's `replay.sequence`, if it had one."""
        return self.config.get("replay", {}).get("sequence")  # type: ignore[no-any-return]

    def write(self, store: Store) -> None:
        stamped = self.model_copy(update={"checksum": self._checksum()})
        while (
            len(text := stamped.model_dump_json(indent=1).encode()) >= MOST_MANIFEST_BYTES and stamped.parts
        ):
            stamped = stamped.model_copy(update={"parts": stamped.parts[: len(stamped.parts) // 2]})
        store.write(MANIFEST, [text, b"\n"], "manifest")

    def _checksum(self) -> str:
        """The value for `checksum`. It leaves out `parts`, which are checked against their sidecars."""
        data = json.loads(self.model_dump_json(exclude={"parts"}), parse_float=_number)
        fields = [data["workers"], data["chunks"], data["spec"], self.sequence]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    def _sign_of_edit(self, spec: Spec) -> str | None:
        """What shows an edit, if anything. Without a checksum, that is a value unlike its other copies."""
        if len({part.name for part in self.parts}) < len(self.parts):
            return "it lists a part twice"
        if self.checksum is not None:
            is_sound = self.checksum == self._checksum()
            return (
                None if is_sound else "workers, chunks, spec or replay.sequence does not match its checksum"
            )
        used = {"workers.count": self.workers, "workers.envs": spec.envs, "workers.unroll": spec.unroll}
        used |= {f"frame_stack.{name}": getattr(spec, name) for name in ("n_frames", "padding", "layout")}
        copies: list[tuple[str, object, object]] = [(key, used[key], self.settings[key]) for key in used]
        copies += [(key, used[key], self.config[key.split(".")[0]][key.split(".")[1]]) for key in used]
        period = "replay.sequence.period"
        copies.append((period, spec.state_period, self.settings[period]))
        if (sequence := self.sequence) and self.config["replay"]["mode"] != "queue":
            copies.append((period, spec.state_period, sequence["period"]))
        columns = Columns(spec).describe()
        copies += [(name, columns.get(name), self.columns.get(name)) for name in columns | self.columns]
        return next(
            (f"{key} is both {one!r} and {other!r}" for key, one, other in copies if one != other), None
        )


def _number(text: str) -> int | float:
    """A JSON number, the same for `1.0` and `1`: tools that reformat JSON turn one into the other."""
    return int(value) if (value := float(text)).is_integer() else value


def _check_sizes(manifest: Manifest, spec: Spec) -> None:
    """Raises ValueError for a size that no writer gives, before a reader spends time or memory on it."""
    counts = spec.envs, spec.unroll, spec.depth, spec.state_period or 1
    limits = MAX_ENVS, MAX_STEPS, MAX_AGE + 1, MAX_STEPS
    if not all(type(n) is int and 0 < n <= most for n, most in zip(counts, limits, strict=True)):
        raise ValueError(f"its envs, unroll, n_frames and state period are {counts}")
    step_bytes = spec.envs * Columns(spec).row_bytes
    for part in manifest.parts:
        steps = part.chunks * spec.unroll
        # Each row group takes some bytes of the file, whose size is checked against the record.
        if part.stop * spec.chunk_steps > MAX_STEPS or steps // part.group_span > part.nbytes:
            raise ValueError(f"{part.name} cannot have {part.chunks:,} chunks from chunk {part.seq:,} on")
        if (size := part.group_span * step_bytes) > _MOST_GROUP_BYTES:
            raise ValueError(f"{part.name} cannot have row groups of {size:,} bytes")


def damaged_manifest(store: Store, why: str) -> DatasetError:
    return DatasetError(f"{store.label}/{MANIFEST} is damaged ({why}); restore it from a copy")


def read_manifest(store: Store) -> tuple[Manifest, Spec]:
    """The folder's manifest. Raises DatasetError if it is missing, malformed, too new, or edited."""

    def parse(file: pa.NativeFile) -> dict[str, object]:
        if file.size() > MOST_MANIFEST_BYTES:
            raise ValueError(f"it has {file.size():,} bytes, and none has over {MOST_MANIFEST_BYTES:,}")
        return dict(json.loads(file.read()))

    try:
        data = store.reading(MANIFEST, parse)
        if data["format_version"] not in range(1, NEWEST_VERSION + 1):
            raise DatasetError(
                f"{store.label}/{MANIFEST} has format version {data['format_version']!r}, and this release "
                f"reads up to {NEWEST_VERSION}; upgrade stepstream"
            )
        manifest = Manifest.model_validate(data)
        spec = Spec.from_data(manifest.spec)
        _check_sizes(manifest, spec)
        if sign := manifest._sign_of_edit(spec):
            raise damaged_manifest(store, f"it has been edited: {sign}")
    except DatasetError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(
            f"{store.label} is not a dataset: it has no {MANIFEST}; give the folder that collect wrote"
        ) from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise damaged_manifest(store, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RuntimeError,
        StopIteration,
        OverflowError,
    ) as error:
        raise damaged_manifest(store, repr(error)) from None
    return manifest, spec
