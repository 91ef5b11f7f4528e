"""Action spaces. They hold no JAX object, so a learner without JAX can read `run.spec.action_space`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True, init=False)
class Discrete:
    """The integers 0 to `n - 1`."""

    n: int
    dtype: np.dtype[Any]

    def __init__(self, n: int, dtype: npt.DTypeLike = np.int32) -> None:
        if int(n) != n or n < 1:
            raise ValueError(f"Discrete(n={n!r}) has no action; n must be a whole number, 1 or more")
        object.__setattr__(self, "n", int(n))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def sample(self, key: Any) -> Any:
        import jax

        return jax.random.randint(key, (), 0, self.n, self.dtype)

    def contains(self, action: Any) -> Any:
        action = _as_array(action)
        return action.shape == () and (action >= 0) & (action < self.n) & (action % 1 == 0)

    def __repr__(self) -> str:
        return f"Discrete(n={self.n}{'' if self.dtype == np.int32 else f', dtype={self.dtype}'})"


class Box:
    """Arrays of `shape` between `low` and `high`, both included. An integer `dtype` makes it a grid."""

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

    def sample(self, key: Any) -> Any:
        """Uniform where both bounds are finite, else a normal draw folded into the bounds."""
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

    def contains(self, action: Any) -> Any:
        action = _as_array(action)
        return action.shape == self.shape and ((action >= self.low) & (action <= self.high)).all()

    def _identity(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.low.tobytes(), self.high.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        low, high = (b.flat[0] if np.unique(b).size == 1 else b.tolist() for b in (self.low, self.high))
        return f"Box(low={low}, high={high}, shape={self.shape}, dtype={self.dtype})"


Space = Discrete | Box


def as_space(space: Any) -> Space:
    """Reads any library's space that has `n`, or `low`, `high` and `shape`."""
    if isinstance(space, Discrete | Box):
        return space
    if hasattr(space, "n") and not getattr(space, "shape", ()) and not getattr(space, "start", 0):
        return Discrete(int(space.n))
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        if dtype.itemsize == 8:  # JAX computes in 32 bits
            dtype = np.dtype(f"{dtype.kind}4")
        return Box(np.asarray(space.low), np.asarray(space.high), tuple(space.shape), dtype)
    raise ValueError(f"the action space {space!r} is not supported; use Discrete(n) or Box(low, high, shape)")


def _as_array(value: Any) -> Any:
    """Leaves JAX arrays and tracers as they are, so that `contains` works under jit."""
    return value if hasattr(value, "shape") else np.asarray(value)
