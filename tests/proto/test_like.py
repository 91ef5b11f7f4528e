"""Models and learners' states through the wire, and back into their own classes."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepstream
from probe_chunks import Chunks
from stepstream_proto import tree
from stepstream_proto.like import as_like, observations_like
from stepstream_proto.params import decode_params, decode_state, encode_params, encode_state, signature
from stepstream_proto.stacks import step_batch
from stepstream_proto.static import check_static, describe_static


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: Any
    activation: Any = jnp.tanh
    _gain: Any = 0.1
    sizes: tuple = dataclasses.field(default=(2, 3), metadata={"static": True})


class Pair(NamedTuple):
    b: Any
    a: Any


def model(scale):
    keys = {"fry": jax.random.key(scale), "rbg": jax.random.key(scale, impl="rbg")}
    ordered = collections.OrderedDict(z=np.full(2, scale, np.int8), a=scale)
    return Pair(Layer(jnp.full(3, scale, jnp.bfloat16)), [keys, ordered, None])


@pytest.mark.parametrize(
    "like", [model(0), model(0)._replace(b=Layer(jax.ShapeDtypeStruct((3,), jnp.bfloat16)))]
)
def test_a_saved_model_comes_back_as_it_was(tmp_path, like):
    stepstream.save_params(tmp_path / "w", saved := model(5))
    back = stepstream.load_params(tmp_path / "w", like=like)
    assert jax.tree.structure(back) == jax.tree.structure(saved)
    for one, other in zip(jax.tree.leaves(back), jax.tree.leaves(saved), strict=True):
        assert type(one) is type(other) and np.all(one == other)


def test_leaves_are_matched_by_path_and_not_by_order():
    assert as_like({"a": np.int32(1), "b": np.int32(2)}, Pair(0, 0), "") == Pair(b=2, a=1)


def test_a_look_alike_has_the_paths_of_the_real_thing():
    alike = decode_params(encode_params(model(1)))
    assert ("b", "_gain") in signature(alike) == signature(decode_params(encode_params(alike)))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.zeros(2, np.float32), "v": 0}, "has a leaf at v that they lack"),
        ({"W": np.zeros(2, np.float32)}, "has nothing at w and has a leaf at W"),
        ({"w": np.zeros(3, np.float32)}, r"it has float32\[3\] at w, and they float32\[2\]"),
        ({"w": jnp.zeros(2, np.int32)}, r"it has int32\[2\] at w"),
    ],
)
def test_a_like_that_does_not_fit_is_refused_by_its_path(like, message):
    with pytest.raises(ValueError, match=message):
        as_like({"w": np.zeros(2, np.float32)}, like, "the weights")


@pytest.mark.parametrize("name", ["sizes", "activation"])
def test_a_changed_static_part_is_refused_by_name(name):
    expected = describe_static({"net": Layer(0.0)})
    check_static({"net": Layer(np.ones(3))}, expected, "the weights")
    check_static(decode_params(encode_params({"net": Layer(0.0)})), expected, "the weights")
    with pytest.raises(ValueError, match=f"differ at net/{name}, which is static: got sin"):
        check_static({"net": Layer(0.0, **{name: jnp.sin})}, expected, "the weights")


@pytest.mark.parametrize("encode", [encode_params, encode_state])
def test_an_object_that_would_be_lost_is_refused(encode):
    with pytest.raises(ValueError, match="the leaf at rng is a Generator"):
        encode({"rng": np.random.default_rng(0)})


class Normaliser:
    def __call__(self, x):
        return x


@pytest.mark.parametrize("value", [np.random.default_rng(0), collections.deque([1.0]), Normaliser()])
def test_a_state_refuses_such_an_object_inside_a_class_too(value):
    with pytest.raises(ValueError, match=f"the leaf at w is a {type(value).__name__}, which cannot be saved"):
        encode_state(Layer(value))


def test_a_part_of_a_state_that_has_grown_comes_as_it_is():
    state = {"returns": [1.5, 2.5], "best": {"at": 3}, "seen": {"a": 1}, "worst": None}
    like = {"returns": [], "best": None, "seen": {}, "worst": 0.0}
    assert as_like(decode_state(encode_state(state))[0], like, "") == state


def test_a_float_is_not_cut_to_fit_an_array_of_ints():
    with pytest.raises(ValueError, match=r"it has int32\[\] at x, and they float"):
        as_like({"x": 2.7}, {"x": jnp.array(0)}, "the state")


def test_what_like_holds_twice_is_one_object_again_if_its_values_agree():
    tied = Layer(0.0)
    same, other = (decode_params(encode_params([Layer(1.0), Layer(w)])) for w in (1.0, 2.0))
    first, second = as_like(same, [tied, tied], "")
    assert first is second and [layer.w for layer in as_like(other, [tied, tied], "")] == [1, 2]


def test_a_learners_state_keeps_pythons_values_exactly():
    generator = np.random.default_rng(3).bit_generator.state
    state = {"rng": generator, "best": 0.1, "steps": -(2**40), "run": "naïve", "by_id": {0: (True, None)}}
    assert repr(decode_state(encode_state(state))[0]) == repr(jax.tree.map(lambda leaf: leaf, state))
    assert as_like(decode_state(encode_state(state))[0], state | {"best": 0, "run": ""}, "") == state


class More(NamedTuple):
    short: Any
    pixels: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Seen:
    vector: Any
    more: More


def test_records_come_in_the_users_observation_class():
    chunks = Chunks(unroll=4, frames="tree", n_frames=2)
    plain = step_batch(chunks.make(0, 0, 0), chunks.layout)
    convert = observations_like(Seen(0, More(0, 0)), chunks.layout.spec)
    batch, rows = convert(plain), convert(plain.transitions())
    pairs = [(batch.first_obs, plain.first_obs), (batch.step.init_obs, plain.step.init_obs)]
    for own, theirs in (*pairs, (rows.next_obs, plain.step.obs)):
        assert type(own) is Seen and own.more.short is theirs["more"]["short"]
    assert type(batch.transitions().obs.more).__name__ == "More"
    assert dict(tree.items(batch.transitions().obs)).keys() == dict(tree.items(rows.obs)).keys()
    with pytest.raises(ValueError, match="has nothing at more/pixels"):
        observations_like(Seen(0, None), chunks.layout.spec)


def looped():
    inner = {"w": np.zeros(2), "more": []}
    inner["more"] += [inner, inner]
    return {"net": inner}


def looped_layer():
    layer = Layer(None)
    layer.w = [layer]
    return layer


@pytest.mark.parametrize(("make", "path"), [(looped, "net/more/0"), (looped_layer, "w/0")])
@pytest.mark.parametrize(
    "use",
    [
        encode_params,
        encode_state,
        describe_static,
        lambda params: check_static(params, {"sizes": "()"}, "the weights"),
        lambda params: tree.without(params, ["w"]),
        lambda like: as_like({"w": np.zeros(2)}, like, "the weights"),
    ],
)
def test_a_tree_that_contains_itself_is_refused_by_the_path(use, make, path):
    with pytest.raises(ValueError, match=f"contains itself at {path};"):
        use(make())


def test_a_tree_too_deep_to_walk_is_refused_and_one_that_holds_a_part_twice_is_not():
    deep = part = [np.zeros(1)]
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        encode_params(deep)
    assert as_like([[np.ones(1)], [np.ones(1)]], [part, part], "") == [[1], [1]]
