"""PyArrow and DuckDB, two independent readers, both find exactly what the encoder was given."""

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import flip_byte

from probe import assert_same
from stepstream.datasets.format import encoder
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells, ParquetEncoder
from stepstream_proto.spaces import Discrete
from stepstream_proto.spec import ArraySpec, Spec

DTYPES = ["bool", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
SHAPES = [(), (1,), (2, 3), (0,), (32, 33)]


def write(path, frames, ended, groups=1):
    """Row groups with those frames, zeros in the other columns, and `t` counting the rows."""
    act, rows = ArraySpec((), np.dtype("i4")), len(frames)
    frame = ArraySpec(frames.shape[1:], frames.dtype)
    columns = Columns(Spec(frame, act, {}, {}, None, Discrete(2), envs=1, unroll=1))
    cells = {column.name: Cells(np.zeros(rows, column.stored)) for column in columns.stored}
    cells |= {"obs": Cells(frames), "init_obs": Cells(frames[ended], ended)}
    with open(path, "wb") as file:
        parquet = ParquetEncoder(columns, file.write)
        for group in range(groups):
            parquet.add(rows, cells | {"t": Cells(np.arange(rows) + group * rows - 5)})
        parquet.finish()
    return columns


def noise(rng, dtype, shape):
    """Any bits but NaN's."""
    dtype = np.dtype(dtype)
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    values = bits.view(dtype).reshape(shape)
    if "float" in dtype.name:
        with np.errstate(invalid="ignore"):
            values[np.isnan(values)] = -np.inf
    return values


def check(path, frames, ended):
    columns = write(path, frames, ended)
    table = pq.ParquetFile(path, page_checksum_verification=True).read()
    table.validate(full=True)
    assert table.schema.equals(columns.schema)
    (obs,), (init_obs,) = columns.obs, columns.init_obs
    assert_same(obs.from_arrow(table, len(frames)), frames)
    assert_same(init_obs.from_arrow(table, ended.sum()), frames[ended])
    if frames.size:
        assert table["init_obs"].is_valid().to_pylist() == ended.tolist()
    return table


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_dtype_and_shape_comes_back_exactly(tmp_path, dtype, shape):
    check(tmp_path / "file", noise(np.random.default_rng(0), dtype, (11, *shape)), np.arange(11) % 3 == 1)


@pytest.fixture(scope="module")
def duckdb():
    with pytest.importorskip("duckdb").connect() as connection:
        yield connection


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([(1,), (9,), (17, 1), (64, 3), (2501,), (701, 5), (9, 1030)]),
    spread=st.sampled_from([1, 2, 3, 256, 257, 300, None]),
    share_ended=st.sampled_from([0, 0.1, 1]),
    seed=st.integers(0, 99),
)
def test_pyarrow_and_duckdb_agree_on_every_encoding(
    tmp_path_factory, duckdb, dtype, size, spread, share_ended, seed
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "encoded.parquet"
    frames = noise(rng, dtype, size)
    if spread and frames.dtype.kind in "iu":  # a narrow range anywhere, which may wrap around
        frames = frames.flat[0] + rng.integers(0, spread, size).astype(dtype)
    elif spread:
        frames = rng.choice(frames.reshape(-1)[:spread], size)
    table = check(path, frames, rng.random(len(frames)) < share_ended)
    found = duckdb.execute("SELECT obs, init_obs FROM read_parquet(?)", [str(path)]).fetchall()
    assert found == list(zip(table["obs"].to_pylist(), table["init_obs"].to_pylist(), strict=True))


def test_each_column_has_the_parquet_type_that_pyarrow_gives_it(tmp_path):
    for dtype in DTYPES:
        for shape in SHAPES:
            table = check(tmp_path / "ours", np.zeros((3, *shape), dtype), np.ones(3, bool))
            pq.write_table(table, tmp_path / "theirs")
            ours, theirs = (pq.ParquetFile(tmp_path / name).schema for name in ("ours", "theirs"))
            assert ours.equals(theirs), (dtype, shape)


def test_statistics_bound_each_row_group_so_that_filters_are_right(tmp_path, duckdb):
    write(path := tmp_path / "file", np.full(50, 2**32 - 1, np.uint32), np.zeros(50, bool), groups=20)
    metadata = pq.read_metadata(path)
    t, obs = (metadata.row_group(0).column(i).statistics for i in (2, 6))
    assert (t.min, t.max, obs.min, obs.max) == (-5, 44, 2**32 - 1, 2**32 - 1)
    assert pq.read_table(path, filters=[("t", "<", 46)])["t"].to_pylist() == list(range(-5, 46))
    query = "SELECT count(*) FROM read_parquet(?) WHERE t BETWEEN -1 AND 45 AND obs > 7"
    assert duckdb.execute(query, [str(path)]).fetchone() == (47,)


@pytest.mark.parametrize(("decimals", "codec"), [(7, "UNCOMPRESSED"), (2, "ZSTD"), (0, "ZSTD")])
def test_only_floats_that_are_noise_go_uncompressed(tmp_path, decimals, codec):
    frames = np.random.default_rng(0).normal(0, 0.05 if decimals == 2 else 1, (5000, 4)).round(decimals)
    write(tmp_path / "file", frames.astype(np.float32), np.zeros(5000, bool))
    group = pq.read_metadata(tmp_path / "file").row_group(0).to_dict()
    codecs = {column["path_in_schema"]: column["compression"] for column in group["columns"]}
    assert codecs.pop("obs.list.element") == codec
    assert set(codecs.values()) == {"ZSTD"}


def test_a_flipped_bit_fails_its_pages_checksum(tmp_path):
    write(path := tmp_path / "file", noise(np.random.default_rng(0), "f4", (500, 4)), np.zeros(500, bool))
    flip_byte(path, pq.read_metadata(path).row_group(0).column(6).data_page_offset + 1000)
    with pytest.raises(OSError, match="CRC"):
        pq.ParquetFile(path, page_checksum_verification=True).read()


def test_a_page_that_parquet_cannot_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_PAGE_BYTES", 4000)
    with pytest.raises(ValueError, match=r"cannot hold 4,096 bytes; lower workers\.envs"):
        write(tmp_path / "file", np.zeros((4, 1024), np.uint8), np.zeros(4, bool))
