"""Ids: the names by which a config points at code. Nothing here imports JAX, so a typo is refused at once."""

from __future__ import annotations

import difflib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import operator
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from stepstream_workers.loading import registries
from stepstream_workers.loading.job import FileFunction, JobError
from stepstream_workers.loading.job import Function as Function
from stepstream_workers.loading.job import Id as Id
from stepstream_workers.loading.versions import check_version, package_name
from stepstream_workers.loading.versions import install_command as install_command

Kind = Literal["env", "policy", "function"]

BUILTIN_ENVS = {
    "cartpole-control": "stepstream_workers.envs.cartpole:make",
    "pendulum-control": "stepstream_workers.envs.pendulum:make",
    "catch-pixels": "stepstream_workers.envs.catch:make",
}
BUILTIN_POLICIES = ("random",)

# A suite's name is also that of its extra. The function takes (name, **kwargs).
SUITES = {
    suite: f"stepstream_workers.suites.{suite}:make"
    for suite in (
        "ale",
        "brax",
        "craftax",
        "envpool",
        "gymnasium",
        "gymnax",
        "jaxmarl",
        "jumanji",
        "myriad",
        "navix",
        "pgx",
        "playground",
        "xminigrid",
    )
}
HOST_SUITES = "ale", "envpool", "gymnasium"
"""The suites whose environments run outside JAX."""

_FORMS = "module:function or path/file.py:function"
_sources: dict[str, str] = {}
"""The text that each file's module was made from, by its path."""
_loading = threading.RLock()


def register_env(name: str, factory: Function) -> None:
    """Gives an environment a name that is an id in this process, and in the runs that it starts.

    Args:
        name: Any text without `:` or `/`. Registering it again replaces it.
        factory: A function that takes `env.kwargs`, and returns an environment.

    Raises:
        ValueError: If the name is malformed or built in.

    Example:
        ```python
        register_env("short-pole", lambda: make_env("cartpole-control", max_steps=50))
        stepstream.start({"env": "short-pole"})
        ```
    """
    if not isinstance(name, str) or not name or ":" in name or "/" in name:
        raise JobError(f"cannot register {name!r}; a name is a string without ':' or '/'")
    if name in BUILTIN_ENVS or name in BUILTIN_POLICIES:
        raise JobError(f"cannot register {name!r}, which is built in; choose another name")
    if not callable(factory):
        raise JobError(f"cannot register {name!r}; pass a function that returns an environment")
    registries.registered[name] = factory


def env_names() -> list[str]:
    """The built-in and the registered names."""
    return [*BUILTIN_ENVS, *registries.registered]


def is_installed(suite: str) -> bool:
    """Whether a suite can be imported."""
    spec = importlib.util.find_spec(package_name(suite))
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def suite_ids(suite: str) -> list[str]:
    """The ids of a suite's environments. It imports the suite, which takes seconds."""
    return [f"{suite}/{name}" for name in sorted(load(SUITES[suite].replace(":make", ":names"))())]


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the known word most like `word`, or else some known words."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    if close:
        return f"did you mean {by_lower[close[0]]!r}?"
    names = sorted(by_lower.values())
    return f"known: {', '.join(names[:12]) or 'none'}{', ...' if len(names) > 12 else ''}"


def describe(id: Id) -> str:
    """An id as text, for messages."""
    if isinstance(id, str | FileFunction):
        return str(id)
    return str(getattr(id, "__qualname__", None) or repr(id))


def check_id(id: Id, kind: Kind, *, extras: bool = True) -> None:
    """Raises JobError for an id that cannot work, without running any of its code.

    Neither a file nor a module is looked for. `extras=False` does the same for a suite.
    """
    if callable(id) or isinstance(id, FileFunction):
        return
    noun = "environment" if kind == "env" else kind
    if not isinstance(id, str) or not id:
        raise JobError(f"{id!r} is no {noun} id; give a function, {_FORMS}")
    known = env_names() if kind == "env" else BUILTIN_POLICIES
    if _names_function(id) or id.endswith(".py"):
        where, _, name = id.rpartition(":")
        dotted = name if where.endswith(".py") else f"{where}.{name}"
        if not all(part.isidentifier() for part in dotted.split(".")):
            raise JobError(f"the id {id!r} is malformed; write {_FORMS}")
    elif kind == "function":
        raise JobError(f"{id!r} names no function; write {_FORMS}")
    elif kind == "env" and "/" in id:
        suite, name = id.split("/", 1)
        if suite not in SUITES:
            meant = {"gym": "gymnasium", "atari": "ale"}.get(suite.lower(), suite)
            raise JobError(f"unknown suite {suite!r} in {id!r}; {nearest(meant, SUITES)}")
        if not name:
            raise JobError(f"{id!r} names no environment; write {suite}/NAME")
        if extras and not is_installed(suite):
            raise JobError(
                f"{id!r} needs {suite}, which is not installed; "
                f"in stepstream's folder, run: {install_command(suite)}"
            )
        if extras:
            check_version(suite)
    elif id not in known:
        forms = f"suite/name, {_FORMS}" if kind == "env" else _FORMS
        is_gymnasiums = kind == "env" and re.search(r"-v\d+$", id)
        hint = f"for Gymnasium's, write gymnasium/{id}; or " if is_gymnasiums else ""
        raise JobError(f"unknown {noun} {id!r}; {hint}{nearest(id, known)} (An id may also be {forms}.)")


def portable(id: Id) -> Id:
    """What to send to a worker, which has neither this process's registry nor, perhaps, its files."""
    if not isinstance(id, str):
        return id
    file, _, name = id.rpartition(":")
    if not file.endswith(".py"):
        return registries.registered.get(id, id)
    path = Path(os.path.realpath(os.path.expanduser(file)))
    try:
        return FileFunction(str(path), importlib.util.decode_source(path.read_bytes()), name)
    except FileNotFoundError:
        others = [other.name for other in path.parent.glob("*.py")]
        hint = f"; {nearest(path.name, others)}" if others else ""
        raise JobError(f"there is no file {file!r} (looked for {path}){hint}") from None
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise JobError(f"cannot read {path} as Python source: {error}") from None


def load(id: Id, kind: Kind = "env") -> Function:
    """The function that an id names. What the user's module raises on import passes through untouched."""
    check_id(id, kind)
    id = portable(id)
    if isinstance(id, FileFunction):
        return _function_in(_file_module(id), id.name, id.path)
    if callable(id):
        return id
    id = BUILTIN_ENVS.get(id, id)
    if _names_function(id):
        module, name = id.split(":")
        return _function_in(_import(module), name, f"the module {module}")
    suite, name = id.split("/", 1)
    return functools.partial(load(SUITES[suite]), name)


def call(id: Id, *args: object, kwargs: Mapping[str, object] | None = None) -> Any:
    """Calls what an id names. Arguments that its signature does not take are refused by name."""
    function, kwargs = load(id), kwargs or {}
    signature = signature_of(function)
    parameters = signature.parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        check_kwargs(describe(id), kwargs, named)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise JobError(f"cannot call {describe(id)}{signature}: {error}") from None
    return function(*args, **kwargs)


def signature_of(function: Function) -> inspect.Signature:
    """A function's signature. A compiled function that has none is taken to accept anything."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def takes(function: Function, n_arguments: int) -> bool:
    """Whether it can be called with that many positional arguments, as far as its signature tells."""
    try:
        signature_of(function).bind(*[None] * n_arguments)
    except TypeError:
        return False
    return True


def check_kwargs(owner: str, kwargs: Iterable[str], known: Collection[str]) -> None:
    """Raises JobError for the first name that is not among those that `owner` takes."""
    for name in kwargs:
        if name not in known:
            raise JobError(f"{owner} takes no argument {name!r}; {nearest(str(name), known)}")


def _names_function(id: str) -> bool:
    """Whether it names a module's or a file's function. `gymnasium/package:Name-v0` does not."""
    return ":" in id and (".py:" in id or not id.startswith("gymnasium/"))


def _function_in(module: ModuleType, name: str, where: str) -> Function:
    try:
        found: object = operator.attrgetter(name)(module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise JobError(f"{where} has no function {name!r}; {nearest(name, known)}") from None
    if not callable(found):
        raise JobError(f"{name!r} in {where} is a {type(found).__name__}; an id must name a function")
    return found


def _import(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        _make_importable(os.getcwd())  # as `python -m` does, but an installed command does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise JobError(
            f"there is no module {name!r}; install it, list it in runtime_env, or write path/file.py:function"
        ) from None


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's random.py hides nothing
    importlib.invalidate_caches()


def _file_module(file: FileFunction) -> ModuleType:
    """One module for each file, however it is reached, so that its classes exist once."""
    with _loading:
        _make_importable(os.path.dirname(file.path))
        name = _module_name(file.path)
        # A module that was imported plainly is taken to have this text.
        if name not in sys.modules or _sources.get(file.path, file.source) != file.source:
            _execute(file, name)
        _sources[file.path] = file.source
        return sys.modules[name]


def _module_name(path: str) -> str:
    """The name that a sibling would import the file by, unless that means another module."""
    stem = Path(path).stem
    origin = getattr(sys.modules.get(stem), "__file__", None)
    if stem not in sys.modules and stem.isidentifier():
        origin = getattr(importlib.util.find_spec(stem), "origin", path)
    if origin and path in (origin, os.path.realpath(origin)):
        return stem
    return f"stepstream_file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def _execute(file: FileFunction, name: str) -> None:
    # With no modification time, linecache never swaps these lines for those on the disk.
    lines = [f"{line}\n" for line in file.source.split("\n")]
    linecache.cache[file.path] = (len(file.source), None, lines, file.path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file.path
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        sys.modules.pop(name, None)
        raise
