"""What a dataset says about itself, as plain JSON. Reading it imports and runs nothing that it names."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stepstream.datasets.store import Store
from stepstream.errors import DatasetError
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
PART_NAME = re.compile(r"part-(\d{5})-(\d{10})\.parquet")

Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]


class Record(BaseModel):
    # JSON has no NaN or infinity, so those are written as strings.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Totals(Record):
    """Of one number from each finished episode."""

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
        """None stands for a figure that is not finite, as all are before an episode has ended."""
        mean = self.sum / self.count if self.count else math.nan
        variance = self.sum_of_squares / self.count - mean * mean if self.count else math.nan
        figures = {"mean": mean, "std": math.sqrt(max(variance, 0.0)), "min": self.min, "max": self.max}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}


class Part(Record):
    """`chunks` consecutive chunks of one worker, from `seq` on."""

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
    lengths: Totals

    @property
    def name(self) -> str:
        return part_name(self.worker, self.seq)

    @property
    def stop(self) -> int:
        return self.seq + self.chunks


def part_name(worker: int, seq: int) -> str:
    return f"part-{worker:05d}-{seq:010d}.parquet"


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    workers: Positive
    chunks: Positive
    """Asked of each worker."""
    complete: bool = False
    config: dict[str, Any]
    settings: dict[str, Any]
    """Those that decide the rows, by dotted key. A resume must repeat them."""
    weights_sha256: str
    env_params_sha256: str
    libraries: dict[str, str]
    columns: dict[str, str]
    """Each column's dtype and shape, for readers other than this one."""
    spec: dict[str, Any]
    parts: tuple[Part, ...] = ()
    """A collection that was killed may have finished more, which their sidecars describe."""

    def write(self, store: Store) -> None:
        store.write(MANIFEST, [self.model_dump_json(indent=1).encode(), b"\n"], "manifest")


def read_manifest(store: Store) -> tuple[Manifest, Spec]:
    label = f"{store.label}/{MANIFEST}"
    try:
        data = json.loads(store.read(MANIFEST))
        version = data["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(
            f"{store.label} is not a dataset: it has no {MANIFEST}; give the folder that collect wrote"
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DatasetError(f"{label} is damaged ({error!r}); restore it from a copy") from None
    if version != FORMAT_VERSION:
        raise DatasetError(
            f"{label} has format version {version!r}, and this release reads {FORMAT_VERSION}; "
            "upgrade stepstream"
        )
    try:
        manifest = Manifest.model_validate(data)
        spec = Spec.from_data(manifest.spec)
        counts = spec.envs, spec.unroll, spec.depth, spec.state_period or 1
        if not all(type(n) is int and n > 0 for n in counts):
            raise ValueError(f"its envs, unroll, n_frames and state period are {counts}")
    except ValidationError as error:
        fault = error.errors()[0]
        why = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise DatasetError(f"{label} is damaged ({why}); restore it from a copy") from None
    except (ValueError, KeyError, TypeError, RuntimeError, StopIteration) as error:
        raise DatasetError(f"{label} is damaged ({error!r}); restore it from a copy") from None
    return manifest, spec
