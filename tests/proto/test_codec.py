"""The wire format, chunks in it, and files of parameters."""

import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_np

import probe
from probe_chunks import Chunks
from stepstream_proto import codec, params
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import DecodeError
from stepstream_proto.stacks import step_batch

HERE = Path(__file__).parent
DTYPES = st.sampled_from(["?", "u1", "i2", "f2", "u4", "f4", "i8", "f8", "c8", ">f4"])
ARRAYS = st_np.arrays(DTYPES, st_np.array_shapes(min_dims=0, min_side=0, max_side=4))
PARAMS_V1 = {
    "layers": [{"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.array([1, -2], np.int8)}],
    "rest": (np.array(True), None, np.array([0.5], ml_dtypes.bfloat16)),
}


@given(st.lists(ARRAYS, max_size=4))
def test_arrays_come_back_equal_and_aligned(arrays):
    value = {"arrays": [array.T for array in arrays], 3: ["text", None, np.float32(0.5)]}
    packed = codec.pack(value)
    assert packed.tobytes() == b"".join(codec.pieces(value))
    back = codec.unpack(packed)
    assert back[3] == ["text", None, 0.5]
    for found, array in zip(back["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, array.T.astype(array.dtype.name), strict=True)
        assert not found.size or found.ctypes.data % 64 == 0


@pytest.mark.parametrize("value", [np.array(["a"]), np.array([None]), object(), {1, 2}])
def test_what_is_not_plain_data_is_refused(value):
    with pytest.raises(ValueError, match="cannot be sent or stored"):
        codec.pack([value])


def test_a_later_version_is_named():
    packed = codec.pack(None)
    packed[4] = 9
    with pytest.raises(DecodeError, match="format version 9; this release reads 1"):
        codec.unpack(packed)


def test_a_chunk_of_version_1_is_still_read():
    chunks = Chunks(envs=2, n_frames=2, frames="pixels", state_period=8)
    chunk = Chunk.decode((HERE / "chunk-v1.bin").read_bytes(), chunks.layout)
    assert (chunk.worker, chunk.seq, chunk.policy_version, chunk.resume[:3]) == (1, 2, 3, (3, 3, 1))
    chunks.oracle.check(step_batch(chunk, chunks.layout))


def test_a_chunk_cut_short_or_of_another_service_is_refused():
    chunks = Chunks(envs=1)
    encoded = chunks.make(0, 0).encode()
    for size in range(len(encoded)):
        with pytest.raises(DecodeError):
            Chunk.decode(encoded[:size], chunks.layout)
    with pytest.raises(DecodeError, match="not a chunk of this service"):
        Chunk.decode(encoded, Chunks(envs=2).layout)


@pytest.mark.parametrize("rounds", [500, pytest.param(4000, marks=pytest.mark.slow)])
def test_damaged_bytes_give_only_clean_errors_under_a_memory_cap(rounds):
    command = [sys.executable, "-W", "error", HERE / "fuzz_decoders.py", str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > rounds / 50


def test_params_of_version_1_are_still_read():
    probe.assert_same(params.load_params(HERE / "params-v1.bin"), PARAMS_V1)


def test_params_take_jax_arrays_and_python_numbers(tmp_path):
    path = tmp_path / "new" / "weights"
    params.save_params(path, {"w": jnp.ones(2, jnp.bfloat16), "rate": 0.5, "n": 3})
    want = {"w": np.ones(2, ml_dtypes.bfloat16), "rate": np.float32(0.5), "n": np.int32(3)}
    probe.assert_same(params.load_params(path), want)
    assert list(path.parent.iterdir()) == [path]


def test_a_python_number_takes_the_dtype_expected_of_it_unless_that_would_lose_its_kind():
    expected = params.signature({"a": np.float64(0), "b": np.float32(0), "c": np.int32(0)})
    found = params.decode_params(
        params.encode_params({"a": 0.1, "b": 1, "c": 0.5, "new": 2}, lambda: expected)
    )
    assert [found[name].dtype.name for name in found] == ["float64", "float32", "float32", "int32"]
    assert found["a"] == 0.1


def test_a_failed_save_keeps_the_old_file(tmp_path):
    params.save_params(tmp_path / "weights", [1.0])
    with pytest.raises(ValueError, match="leaf at a/0 is a str"):
        params.save_params(tmp_path / "weights", {"a": ["text"]})
    assert params.load_params(tmp_path / "weights") == [1.0]


def test_a_changed_byte_in_a_file_is_noticed(tmp_path):
    data = bytearray((HERE / "params-v1.bin").read_bytes())
    data[-1] ^= 1
    (tmp_path / "weights").write_bytes(data)
    with pytest.raises(DecodeError, match=r"weights is not a sound file.*checksum"):
        params.load_params(tmp_path / "weights")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"w": np.zeros(3, "f4")}, r"at w: got float32\[3\], expected float32\[2\]"),
        ({"w": np.zeros(2, "f8")}, r"at w: got float64\[2\]"),
        ({"v": np.zeros(2, "f4")}, r"at w: got nothing \(but something at v\)"),
        ({"w": np.zeros(2, "f4"), "x": [np.zeros(2, "f4")]}, "at x/0: .*expected nothing"),
    ],
)
def test_a_changed_tree_is_named(changed, message):
    with pytest.raises(ValueError, match=message):
        params.check_same(params.signature(changed), params.signature({"w": np.zeros(2, "f4")}), "weights")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.complex64, ml_dtypes.bfloat16])
def test_the_first_nan_is_named_and_no_integer_is_taken_for_one(dtype):
    nan_bits = np.array([-1, 0x7F800001], np.int32)
    sound = {"a": nan_bits, "b": np.array([np.inf, 1, -2], dtype), "c": np.ones(3, dtype), "d": True}
    nans = []
    params.encode_params(sound, on_nan=nans.append)
    params.encode_params({}, on_nan=nans.append)
    assert nans == []
    params.encode_params(sound | {"a": 0, "c": np.array([1, 1, np.nan], dtype)}, on_nan=nans.append)
    assert nans == ["c"]
