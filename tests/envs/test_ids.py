"""Ids, and what a wrong one says."""

import pickle
import subprocess
import sys
import threading
import traceback

import cloudpickle
import pytest

from stepstream.envs import make_env, register_env
from stepstream_workers.loading import ids, registries
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.shipping import pack_job, unpack_job

FACTORY = """
from stepstream.envs import make_env

LIMIT = 7

def make(max_steps=LIMIT):
    return make_env("pendulum-control", max_steps=max_steps)

def nothing():
    pass

def needs(size):
    pass

def fails():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory with `my_task.py`. What a test imports or registers is forgotten after it."""
    (tmp_path / "my_task.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registries, "registered", {})
    yield tmp_path
    for name in ("my_task", "my_sibling"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("id", ["my_task:make", "my_task.py:make", "./my_task.py:make"])
def test_a_module_or_file_in_the_working_directory(id):
    assert make_env(id).config.max_steps == 7
    assert make_env(id, max_steps=9).config.max_steps == 9


def test_a_function_and_a_registered_name():
    def factory(limit=3):
        return make_env(max_steps=limit)

    register_env("short", factory)
    assert make_env(factory).config.max_steps == 3
    assert make_env("short", limit=4).config.max_steps == 4
    assert ids.portable("short") is factory and "short" in ids.env_names()


def test_a_file_is_one_module_however_it_is_named(folder):
    (folder / "my_sibling.py").write_text("from my_task import make\n")
    assert ids.load("my_task.py:make") is ids.load("my_sibling.py:make") is ids.load("my_task:make")


def test_a_file_may_have_any_name_and_hides_no_module(folder):
    (folder / "my envs").mkdir()
    for name in ("my envs/task-1.py", "pickle.py"):
        (folder / name).write_text("\ufeff" + FACTORY.replace("\n", "\r\n"))
        assert make_env(f"{name}:make").config.max_steps == 7
    assert sys.modules["pickle"] is pickle


def test_an_edited_file_is_read_again(folder):
    assert make_env("my_task.py:make").config.max_steps == 7
    (folder / "my_task.py").write_text(FACTORY.replace("7", "8"))
    assert make_env("my_task.py:make").config.max_steps == 8


def test_a_portable_id_needs_no_file_even_for_its_traceback(folder):
    sent = pickle.dumps([ids.portable("my_task.py:make"), ids.portable("my_task.py:fails")])
    (folder / "my_task.py").unlink()
    make, fails = pickle.loads(sent)
    assert make_env(make).config.max_steps == 7
    with pytest.raises(ZeroDivisionError) as raised:
        make_env(fails)
    assert "return 1 / 0" in "".join(traceback.format_exception(raised.value))


def test_a_failed_import_inside_the_users_module_passes_through(folder):
    (folder / "my_task.py").write_text("import no_such_dependency\n")
    for id in ("my_task:make", "my_task.py:make"):
        with pytest.raises(ModuleNotFoundError, match="no_such_dependency"):
            make_env(id)


@pytest.mark.parametrize(
    ("id", "kwargs", "message"),
    [
        ("cartpole", {}, "unknown environment 'cartpole'; did you mean 'cartpole-control'"),
        ("gymnx/CartPole-v1", {}, "unknown suite 'gymnx'.*did you mean 'gymnax'"),
        ("gymnax/", {}, "names no environment"),
        ("", {}, "is no environment id"),
        (3, {}, "3 is no environment id"),
        ("my_task.py", {}, "malformed; write module:function or path/file.py:function"),
        ("my_task:make()", {}, "malformed"),
        ("my_tusk.py:make", {}, "no file 'my_tusk.py'.*did you mean 'my_task.py'"),
        ("my_tusk:make", {}, "no module 'my_tusk'"),
        ("my_task.py:mak", {}, "has no function 'mak'; did you mean 'make'"),
        ("my_task.py:LIMIT", {}, "an id must name a function"),
        ("my_task.py:nothing", {}, "returned is None, not an environment"),
        ("my_task.py:needs", {}, "missing a required argument: 'size'"),
        ("my_task.py:make", {"max_step": 1}, "takes no argument 'max_step'; did you mean 'max_steps'"),
    ],
)
def test_a_wrong_id_is_named(id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(id, **kwargs)


def test_a_missing_extra_names_its_install_command(folder, monkeypatch):
    monkeypatch.setitem(ids.SUITES, "absent_suite", "absent_suite:make")
    (folder / "absent_suite").mkdir()  # a folder of that name is no installation
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(ValueError, match=r'not installed.*pip install "\.\[absent_suite\]"'):
        make_env("absent_suite/Maze")


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [
        ("a/b", print, "without ':' or '/'"),
        ("catch-pixels", print, "built in"),
        ("mine", 3, "pass a function"),
    ],
)
def test_bad_registrations_are_refused(name, factory, message):
    with pytest.raises(ValueError, match=message):
        register_env(name, factory)


def test_checking_an_id_imports_neither_jax_nor_the_users_code():
    code = (
        "import sys; from stepstream_workers.loading.ids import check_id\n"
        "for id in ('catch-pixels', 'my_task:make', 'my_task.py:make'): check_id(id, 'env')\n"
        "assert not {'jax', 'my_task'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_job_repeats_a_registered_name_elsewhere_and_imports_no_suite_for_it():
    script = (
        "import sys, cloudpickle; from stepstream_workers.loading import ids, job, shipping\n"
        "ids.register_env('mine', lambda: 'made')\n"
        "sys.stdout.buffer.write(shipping.pack_job(job.Job(), cloudpickle.Pickler))\n"
        "assert not {'jax', *ids.SUITES} & set(sys.modules)"
    )
    worker = (
        "import sys; from stepstream_workers.loading import ids, shipping\n"
        "packed = sys.stdin.buffer.read(); shipping.unpack_job(packed); shipping.unpack_job(packed)\n"
        "assert ids.call('mine') == 'made' and ids.env_names() == [*ids.BUILTIN_ENVS, 'mine']\n"
        "assert not ids.SUITES.keys() & sys.modules"
    )
    packed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run([sys.executable, "-c", worker], input=packed, check=True)


def test_a_registration_that_cannot_be_sent_is_refused_if_the_job_names_it_and_else_reported(
    monkeypatch, caplog
):
    import gymnasium

    spec = gymnasium.envs.registration.EnvSpec("Locked-v0", print, kwargs={"lock": threading.Lock()})
    monkeypatch.setitem(gymnasium.registry, "Locked-v0", spec)
    with pytest.raises(ValueError, match=r"'gymnasium/Locked-v0' cannot be sent to workers: .*lock"):
        pack_job(Job(env="gymnasium/Locked-v0"), cloudpickle.Pickler)
    assert unpack_job(pack_job(Job(), cloudpickle.Pickler)) == Job()
    [warning] = caplog.messages
    assert "'gymnasium/Locked-v0' cannot be sent" in warning


class Forwarding:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


def test_a_job_takes_along_an_object_that_forwards_its_attributes():
    job = Job(env_kwargs={"wrapped": Forwarding(Forwarding(1 + 2j))})
    assert unpack_job(pack_job(job, cloudpickle.Pickler)).env_kwargs["wrapped"].imag == 2
