"""Feeds damaged chunks and parameters to their decoders. Anything but a DecodeError ends it with a traceback.

`python fuzz_decoders.py ROUNDS` prints, for each decoder, how many inputs it took and how many it refused.
"""

import random
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from probe_chunks import Chunks
from stepstream_proto import codec, params
from stepstream_proto.chunk import Chunk
from stepstream_proto.stacks import step_batch

HEADROOM = 256 << 20
ODD = [None, True, -1, 0, 2**31, 2**63, 1.5, "", "leaf", "named", b"x", [], {}, [[]], [0] * 4, {"a": 1}]
ODD += [np.zeros((), np.int32), np.zeros(0, np.uint8), np.ones((2, 2)), np.full(9, 2**31 - 1, np.int32)]
RUNS = [b"\xff" * 8, b"\xdd\xff\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\x91" * 2000, b"\0" * 4]


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([300, len(data)])))
        new = rng.choice(RUNS) if rng.random() < 0.3 else rng.randbytes(1)
        data[at : at + rng.choice([0, len(new), len(new), len(new)])] = new
    return bytes(data)


def damage_value(rng, value):
    """Sound msgpack of the wrong form, which random bytes seldom make."""
    if isinstance(value, np.ndarray) and rng.random() < 0.5:
        return value.T if rng.random() < 0.5 else value.reshape(-1)[:1]
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damage_value(rng, value[key])
    return value


def main(rounds, path):
    chunks = Chunks(n_frames=3, frames="tree", state_period=8)
    weights = {"a": [np.ones((2, 3), np.float32), None], "b": chunks.oracle.step_batch(0, 0).step}
    params.save_params(path, weights)

    def read_chunk(data):
        step_batch(Chunk.decode(data, chunks.layout), chunks.layout).transitions()

    def read_file(data):
        path.write_bytes(data)
        params.load_params(path)

    cases = [
        (read_chunk, chunks.make(1, 2).encode().tobytes()),
        (params.decode_params, params.encode_params(weights).tobytes()),
        (read_file, path.read_bytes()),
    ]
    if sys.platform == "linux":
        cap = psutil.Process().memory_info().vms + HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    rng = random.Random(0)
    for decode, sound in cases:
        value, refused = codec.unpack(sound), 0
        for i in range(rounds):
            data = damage_bytes(rng, sound) if i % 2 else codec.pack(damage_value(rng, value)).tobytes()
            try:
                decode(data)
            except codec.DecodeError:
                refused += 1
        print(rounds - refused, refused)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), Path(folder, "params"))
