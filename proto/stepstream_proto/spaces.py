"""Action spaces. They hold no JAX object, so a learner without JAX can read `run.spec.action_space`."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import numpy.typing as npt

from stepstream_proto import tree
from stepstream_proto.codec import dtype_named
from stepstream_proto.pytrees import Action
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import jax


@dataclass(frozen=True, init=False)
class Discrete:
    """The space of the integers 0 to `n - 1`.

    Attributes:
        n: The number of actions.
        dtype: That of an action.

    Example:
        ```python
        Discrete(3).sample(jax.random.key(0))  # int32[]
        ```
    """

    n: int
    dtype: np.dtype[np.generic]
    shape: ClassVar[tuple[int, ...]] = ()

    def __init__(self, n: int, dtype: npt.DTypeLike = np.int32) -> None:
        if int(n) != n or n < 1:
            raise ValueError(f"Discrete(n={n!r}) has no action; n must be a whole number, 1 or more")
        object.__setattr__(self, "n", int(n))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    def sample(self, key: jax.Array) -> jax.Array:
        """A uniform draw."""
        import jax

        return jax.random.randint(key, (), 0, self.n, self.dtype)

    def contains(self, action: Action) -> bool | jax.Array:
        """Whether the action is in the space. It works under `jit`."""
        value = _as_array(action)
        return value.shape == () and (value >= 0) & (value < self.n) & (value % 1 == 0)

    def __repr__(self) -> str:
        return f"Discrete(n={self.n}{'' if self.dtype == np.int32 else f', dtype={self.dtype}'})"


class _ByValue:
    """A space that equals any other with the same data."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and space_to_data(self) == space_to_data(other)

    def __hash__(self) -> int:
        return hash(tuple((path, part.shape, part.dtype) for path, part in tree.items(parts(self))))


class Box(_ByValue):
    """The space of arrays between `low` and `high`, both included. An integer `dtype` makes it a grid.

    Args:
        low: The least value of each element, or one for all. It may be `-inf`.
        high: The greatest, likewise.
        shape: That of an action; by default, that of the bounds.
        dtype: That of an action.

    Example:
        ```python
        Box(-1, 1, (6,))  # six torques
        Box(0, [2, 4], dtype=np.int32)  # one choice of three, and one of five
        ```
    """

    def __init__(
        self,
        low: npt.ArrayLike,
        high: npt.ArrayLike,
        shape: tuple[int, ...] | None = None,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        if shape is None:
            shape = np.broadcast_shapes(np.shape(low), np.shape(high))
        self.shape = tuple(int(n) for n in shape)
        self.dtype = np.dtype(dtype)
        self.low = np.broadcast_to(np.asarray(low, self.dtype), self.shape).copy()
        self.high = np.broadcast_to(np.asarray(high, self.dtype), self.shape).copy()
        if not np.all(self.low <= self.high):
            raise ValueError(f"Box(low={low!r}, high={high!r}) is empty; low must not exceed high")

    def sample(self, key: jax.Array) -> jax.Array:
        """A draw that is uniform where both bounds are finite, else a normal draw folded into the bounds."""
        import jax
        import jax.numpy as jnp

        if self.dtype.kind in "iub":
            low, high = self.low.astype(np.int32), self.high.astype(np.int32)
            return jax.random.randint(key, self.shape, low, high + 1).astype(self.dtype)
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        low, high = np.where(has_low, self.low, 0), np.where(has_high, self.high, 0)
        uniform = jax.random.uniform(key, self.shape, self.dtype, low, high)
        if np.all(has_low & has_high):
            return uniform
        normal = jax.random.normal(key, self.shape, self.dtype)
        open_ended = jnp.where(has_low, low + abs(normal), jnp.where(has_high, high - abs(normal), normal))
        return jnp.where(has_low & has_high, uniform, open_ended)

    def contains(self, action: Action) -> bool | jax.Array:
        """Whether the action is in the space. It works under `jit`."""
        value = _as_array(action)
        is_whole = self.dtype.kind not in "iu" or value % 1 == 0
        return value.shape == self.shape and ((value >= self.low) & (value <= self.high) & is_whole).all()

    def __repr__(self) -> str:
        low, high = (b.flat[0] if np.unique(b).size == 1 else b.tolist() for b in (self.low, self.high))
        return f"Box(low={low}, high={high}, shape={self.shape}, dtype={self.dtype})"


class _Composite(_ByValue):
    """Several spaces at once. An action is a tree of the same form as `spaces`."""

    spaces: Tree

    def __getitem__(self, key: int | str) -> Space:
        return as_space(self.spaces[key])

    def sample(self, key: jax.Array) -> Action:
        """A draw from each of the spaces."""
        import jax

        found, structure = tree.flatten(parts(self))
        keys = jax.random.split(key, len(found))
        return structure.unflatten(part.sample(own) for part, own in zip(found, keys, strict=True))

    def contains(self, action: Action) -> bool | jax.Array:
        """Whether the action is in the space. It works under `jit`."""
        try:
            inside = tree.leaves(map_actions(lambda part, own: part.contains(own), self, action))
        except ValueError:
            return False
        return functools.reduce(operator.and_, inside, True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spaces!r})"


class Tuple(_Composite):
    """A space whose actions are tuples, with an action of each of `spaces`."""

    def __init__(self, spaces: Iterable[object]) -> None:
        self.spaces = tuple(map(as_space, spaces))


class Dict(_Composite):
    """A space whose actions are dicts, with an action of each of `spaces` under its name."""

    def __init__(self, spaces: Mapping[str, object]) -> None:
        self.spaces = {name: as_space(spaces[name]) for name in sorted(spaces)}


ArraySpace = Discrete | Box
Space = Discrete | Box | Tuple | Dict


def as_space(space: Any) -> Space:
    """Reads a space of Gymnasium's or gymnax's, or one like them. A grid becomes an integer Box.

    So does a Discrete with a `start`: its shape is `()`, and entry `i` of its mask is the action `low + i`.
    """
    if isinstance(space, Space):
        return space
    start = np.asarray(getattr(space, "start", 0))
    is_discrete = hasattr(space, "n") and not getattr(space, "shape", ())
    if is_discrete and not start:
        return Discrete(int(space.n))
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        if dtype.itemsize == 8 and not ("jax" in sys.modules and sys.modules["jax"].config.jax_enable_x64):
            dtype = np.dtype(f"{dtype.kind}4")
        return Box(np.asarray(space.low), np.asarray(space.high), tuple(space.shape), dtype)
    if is_discrete or hasattr(space, "nvec"):
        return Box(start, start + np.asarray(space.n if is_discrete else space.nvec) - 1, dtype=np.int32)
    classes = {cls.__name__ for cls in type(space).__mro__}
    if "MultiBinary" in classes:
        return Box(0, 1, space.shape, np.int8)
    if isinstance(members := getattr(space, "spaces", None), Mapping):
        return Dict(members)
    if isinstance(members, tuple | list) and "OneOf" not in classes:
        return Tuple(members)
    raise ValueError(
        f"the action space {space!r} is not supported; use Discrete(n), Box(low, high, shape, dtype), "
        "or a Tuple or Dict of them"
    )


def parts(space: Space | _ByValue) -> Tree:
    """The Discrete and Box spaces that `space` consists of, as a tree of the same form as an action."""
    return tree.map_leaves(parts, space.spaces) if isinstance(space, _Composite) else space


def map_actions(
    function: Callable[[ArraySpace, Action], Tree], space: Space | _Composite, action: Action
) -> Tree:
    """`function(part, action)` over a space's parts. Raises ValueError for an action of another form."""
    if not isinstance(space, _Composite):
        return function(space, action)
    if isinstance(space, Dict) and isinstance(action, Mapping) and set(action) == set(space.spaces):
        return {name: map_actions(function, member, action[name]) for name, member in space.spaces.items()}
    if isinstance(space, Tuple) and isinstance(action, tuple | list) and len(action) == len(space.spaces):
        return tuple(map_actions(function, *pair) for pair in zip(space.spaces, action, strict=True))
    raise ValueError(f"an action of the form {tree.map_leaves(np.shape, action)} is not in {space}")


def space_to_data(space: Space | _ByValue) -> dict[str, object]:
    """A space as plain data, fit for msgpack or JSON."""
    if isinstance(space, Discrete):
        return {"dtype": space.dtype.name, "n": space.n}
    if isinstance(space, Box):
        return {
            "dtype": space.dtype.name,
            "low": space.low.tolist(),
            "high": space.high.tolist(),
            "shape": space.shape,
        }
    return {"spaces": tree.map_leaves(space_to_data, cast(_Composite, space).spaces)}


def space_from_data(data: dict[str, Any]) -> Space:
    """The space that `space_to_data` was given."""
    if isinstance(members := data.get("spaces"), dict):
        return Dict({name: space_from_data(member) for name, member in members.items()})
    if members is not None:
        return Tuple(map(space_from_data, members))
    fields: dict[str, Any] = data | {"dtype": dtype_named(data["dtype"])}
    return Discrete(**fields) if "n" in fields else Box(**fields)


def _as_array(value: Action) -> jax.Array:
    """The value as an array. JAX's arrays and tracers stay, so that `contains` works under jit."""
    return cast("jax.Array", value if hasattr(value, "shape") else np.asarray(value))
