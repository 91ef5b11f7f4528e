"""The embedded Ray, seen from outside the process that owns it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from ray_nodes import Host, can_make_nodes, wait_until

from stepstream import ClusterError, ConfigError
from stepstream.runtime.ray import connection, driver, registry

OWNER = """
import os, signal, subprocess, sys
from stepstream.runtime.ray import open_cluster, registry

signal.signal(signal.SIGINT, signal.default_int_handler)
cluster = open_cluster()
import ray

@ray.remote(num_cpus=0, max_restarts=-1)
class Actor:
    def pid(self):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        return os.getpid()

actor = Actor.options(name="mine").remote()
ray.get(actor.pid.remote())
with registry.announced(registry.ServiceRecord("mine", cluster.address, cluster.token, os.getpid())):
    print(cluster.address, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def owner_process():
    with tempfile.TemporaryDirectory() as folder:  # Short, for Ray's sockets.
        places = dict.fromkeys(["HOME", "RAY_TMPDIR", "STEPSTREAM_RUNTIME_DIR"], folder)
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith("RAY_")
        } | places
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", OWNER], env=variables, process_group=0, **pipes
        ) as owner:
            owner.address, owner.variables, owner.folder = (
                owner.stdout.readline().strip(),
                variables,
                Path(folder),
            )
            assert owner.address
            yield owner


@pytest.fixture(scope="module")
def owner():
    with owner_process() as process:
        yield process


def second_process(owner, script):
    result = subprocess.run(
        [sys.executable, "-c", script], env=owner.variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_every_socket_is_on_loopback(owner):
    ends = []
    for process in [psutil.Process(owner.pid), *psutil.Process(owner.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            ends += [end for each in process.net_connections() for end in (each.laddr, each.raddr) if end]
    assert driver.split_address(owner.address)[1] in {end.port for end in ends}
    assert {end.ip for end in ends} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.parametrize(
    "variables", [{"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}]
)
def test_a_process_without_the_token_is_refused(owner, variables):
    script = f"""
import os
os.environ.update({variables}, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
from stepstream.runtime.ray import open_cluster
try:
    open_cluster({owner.address!r})
except RuntimeError as error:
    print(error)
"""
    # An older Ray does not say why it was refused.
    assert re.search("wants a token|needs the cluster's token", second_process(owner, script))


def test_a_second_process_finds_it_by_name_and_a_killed_actor_comes_back(owner):
    script = """
import contextlib, os
from stepstream.runtime.ray.discovery import find_coordinator
with contextlib.ExitStack() as opened:
    cluster, actor = find_coordinator("mine", None, 60, opened)
    import ray
    pid = first = ray.get(actor.pid.remote())
    os.kill(first, 9)
    while pid == first:
        with contextlib.suppress(ray.exceptions.RayActorError):
            pid = ray.get(actor.pid.remote())
    print(cluster.address)
"""
    assert second_process(owner, script).split() == [owner.address]
    assert owner.poll() is None


def test_a_name_is_taken_once_and_a_wrong_one_lists_the_others(owner, monkeypatch):
    monkeypatch.setenv("STEPSTREAM_RUNTIME_DIR", str(owner.folder))
    record = registry.ServiceRecord("mine", "127.0.0.1:1", "token", os.getpid())
    with pytest.raises(ConfigError, match=f"in use by process {owner.pid}"), registry.announced(record):
        pass
    script = """
import contextlib
from stepstream.runtime.ray import connection, discovery
connection.local_addresses = list  # Whatever else runs on this machine is not the test's.
try:
    discovery.find_coordinator("mien", None, 0, contextlib.ExitStack())
except TimeoutError as error:
    print(error)
"""
    assert "those running are 'mine'" in second_process(owner, script)


@pytest.mark.parametrize(
    "end",
    ["kill -9", pytest.param("exit", marks=pytest.mark.slow), pytest.param("Ctrl-C", marks=pytest.mark.slow)],
)
def test_nothing_is_left_behind(end, monkeypatch):
    with owner_process() as owner:
        monkeypatch.setenv("STEPSTREAM_RUNTIME_DIR", str(owner.folder))
        family = psutil.Process(owner.pid).children(recursive=True)
        assert {"gcs_server", "raylet", "sleep"} <= {process.name() for process in family}
        assert registry.names() == ["mine"]
        if end == "exit":
            owner.stdin.close()
        else:
            os.killpg(owner.pid, signal.SIGKILL if end == "kill -9" else signal.SIGINT)
        owner.wait(120)
        if end == "kill -9":
            wait_until(lambda: not any(map(is_running, family)), "Ray's processes to end")
        assert list(filter(is_running, family)) == []
        assert registry.names() == []
        assert [path.name for path in owner.folder.iterdir()] == [f"stepstream-{os.getuid()}"]


@pytest.mark.slow
@pytest.mark.skipif(not can_make_nodes(), reason="needs the right to make network namespaces, and iproute2")
def test_no_packet_is_sent_off_the_machine(tmp_path):
    """Its default route is a dead end inside the test's own namespace, which counts what it is handed."""
    with contextlib.closing(Host("10.77.0.1", {"HOME": str(tmp_path)})) as host:
        host.check(
            "sh",
            "-ec",
            """ip link add out type veth peer name end
            for link in out end; do ip link set $link addrgenmode none arp off multicast off up || :; done
            ip addr add 10.77.0.1/24 dev out
            ip route add default dev out""",
        )

        def sent():
            return json.loads(host.check("ip", "-json", "-stats", "link", "show", "out"))[0]["stats64"]["tx"]

        before = sent()
        host.check(sys.executable, "-c", OWNER + "import time; time.sleep(3)")
        assert sent() == before
        host.check("bash", "-c", "echo >/dev/udp/10.77.0.2/9")
        assert sent() != before


@pytest.mark.parametrize("address", ["http://head:8265", "ray://head:10001", "head", "head:port"])
def test_a_malformed_address_says_what_to_give(address):
    with pytest.raises(ClusterError, match="give the head's HOST:PORT"):
        driver.split_address(address)


def test_an_address_that_is_no_head_fails_at_once(monkeypatch):
    monkeypatch.setattr(connection, "current", lambda: None)  # Other tests may have left one open.
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"nothing answers at {address}"):
            connection.open_cluster(address)
        other.listen()
        with pytest.raises(ClusterError, match=r"not a node of a cluster .* not the dashboard's"):
            connection.open_cluster(address)


def test_only_the_embedded_ray_uses_rays_private_names():
    private = re.compile(r"\bray\.(_[a-z]|experimental)|\b(_client|ray|load\(.*\))\._[a-z]|_on_unavailable")
    sources = Path(driver.__file__).parents[1].rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["embedded.py"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import ray"])
def test_the_process_keeps_its_signals_and_variables_and_sees_only_what_actors_print(first):
    script = f"""
import contextlib, os, signal, sys, time
{first}
from stepstream.runtime.ray import open_cluster

signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
before = dict(os.environ)
with open_cluster():
    import ray

    @ray.remote(num_cpus=0, max_restarts=-1)
    class Actor:
        def pid(self):
            return os.getpid()

        def say(self):
            print("niceness", os.nice(0), flush=True)

    actor = Actor.remote()
    pid = frozen = ray.get(actor.pid.remote())
    os.kill(frozen, signal.SIGSTOP)
    ray.kill(actor, no_restart=False)
    while pid == frozen:
        with contextlib.suppress(ray.exceptions.RayActorError):
            pid = ray.get(actor.pid.remote(), timeout=120)
    os.kill(pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGTERM)
    while True:
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(actor.say.remote())
            break
os.kill(os.getpid(), signal.SIGTERM)
assert dict(os.environ) == before
"""
    variables = {name: value for name, value in os.environ.items() if name != "RAY_worker_niceness"}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(rf"handled\n\(pid=\d+\) niceness {os.nice(0)}\nhandled\n", result.stdout)
