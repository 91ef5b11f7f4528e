"""Jobs on a head and three GPU nodes, sent from a fifth host, which alone has stepstream and the project.

That host reaches only the dashboard's port. JAX cannot use the third node's GPUs.
"""

import collections
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from ray_nodes import DASHBOARD, HEAD, METRICS_PORT, SOURCES, RayNodes, can_make_nodes, finish, wait_until

import probe

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not can_make_nodes(), reason="needs the right to make network namespaces, and iproute2"
    ),
]

ROOT = Path(__file__).resolve().parents[2]
NAME = "ann's-$HOME"
CONFIG = {
    "name": NAME,
    "env": {"id": "mine.py:make_env", "kwargs": {"agents": 2}},
    "policy": "probe.py:make_policy",
    "frame_stack": {"n_frames": 3},
    "workers": {"count": 3, "envs": 4, "unroll": 8},
    # The ratio keeps the workers idle while nothing samples.
    "replay": {"capacity": 4096, "shards": 2, "n_step": 2, "samples_per_insert": 4},
}
LABELLED = {"mean_info": "info/{entry}", "mean_agent_return": "agent_return/{agent}"}
"""The keys of `to_dict()` that share a gauge."""
LEARNER = """
import itertools, json, os, sys
import probe, stepstream

with stepstream.connect(sys.argv[1], timeout=500) as run:
    oracle, seen = probe.Oracle.of(run.config), set()
    run.publish(probe.weights(1))
    for batch in itertools.islice(run.batches(256), 5000):
        oracle.check(batch)
        seen |= set(oracle.locate(batch.key)[0][batch.policy_version == 1].tolist())
        if len(seen) == 3:
            break
    stats = run.stats()
print("learner:", json.dumps({
    "node": os.environ["NODE_IP"],
    "seen": sorted(seen),
    "workers": [[worker.node, worker.device] for worker in stats.workers],
    "shards": [shard.node for shard in stats.shards],
    "stats": stats.to_dict(),
}))
"""
# Its first run goes on until it is stopped. Its second finds the state that the first saved.
TRAIN = """
import json, os, sys
import probe, stepstream
from nets import WIDTH

with stepstream.connect() as run:
    restored = run.restored()
    probe.Oracle.of(run.config).check(run.sample(WIDTH))
    run.checkpoint(extra={"updates": 7})
    print("train:", json.dumps({
        "arguments": sys.argv[1:],
        "rate": open("rate.txt").read(),
        "node": os.environ["NODE_IP"],
        "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
        "updates": restored and int(restored["updates"]),
    }))
    if restored:
        sys.exit(3)
    while True:
        run.wait(0.2)
        run.stats()
"""
OWN_SERVICE = """
import probe, stepstream

with stepstream.start("run.json", {"workers": {"count": 1, "gpus": 0}, "replay.shards": 1}) as run:
    probe.Oracle.of(run.config).check(run.sample(8))
    print("sampled from", run.name)
"""
SMALL = ["--set=workers.count=1", "--set=replay.shards=1", "--set=workers.gpus=0"]
TEAM = "-a team's"
TEXTS = ["--rate=rate.txt", "a b", "$HOME; `id` 'x' \"y\"", "", "*", "--", "--help", "é\n1e3"]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with RayNodes(tmp_path_factory.mktemp("nodes"), gpus=[2, 1, 2], unusable=[2]) as started:
        shutil.copy(probe.__file__, started.project)
        (started.project / "mine.py").write_text("from probe import make_env\n")
        (started.project / "learner.py").write_text(LEARNER)
        (started.project / "run.json").write_text(json.dumps(CONFIG))
        (started.project / "scripts").mkdir()
        (started.project / "scripts/train.py").write_text(TRAIN)
        (started.project / "scripts/nets.py").write_text("WIDTH = 8\n")
        (started.project / "rate.txt").write_text("0.1")
        (started.project / "own.py").write_text(OWN_SERVICE)
        started.leave_laptop_only_the_dashboard()
        yield started


@pytest.fixture(scope="module")
def job(nodes):
    """The id of a job that serves CONFIG."""
    code, output = finish(submit(nodes, "--no-wait", "--json"))
    assert code == 0, output
    return json.loads(re.search(r"^\{.*", output, re.MULTILINE)[0])["job"]


@pytest.fixture(scope="module")
def learner(nodes, job):
    """What a learner found, which ran as a job of its own."""
    code, output = finish(plain_job(nodes, "learner.py", NAME))
    assert code == 0, output + nodes.get(f"{DASHBOARD}/api/jobs/{job}/logs")
    found = json.loads(re.search("^learner: (.*)", output, re.MULTILINE)[1])
    return found | {"jax_imports": [json.loads(path.read_text()) for path in nodes.jax_imports.iterdir()]}


def submit(nodes, *arguments, **variables):
    return nodes.stepstream("submit", "run.json", "--address", DASHBOARD, *arguments, **variables)


def operate(nodes, command, *arguments, code=0):
    """What a command printed on the laptop."""
    ended_with, output = finish(nodes.stepstream(command, "--address", DASHBOARD, *arguments))
    assert ended_with == code, output
    return output


def on_head(nodes, command, *arguments):
    stepstream = sys.executable, "-m", "stepstream", command, f"--address={HEAD}:6379"
    return nodes.head.check(*stepstream, *arguments, PYTHONPATH=os.pathsep.join(map(str, SOURCES)))


def submit_team(nodes, *options):
    settings = [f"name={TEAM}", "workers.max_count=2", f"checkpoint={nodes.folder / 'saved'}"]
    options = [*SMALL, *(f"--set={each}" for each in settings), "--resume", *options]
    return submit(nodes, *options, "--", "python", "scripts/train.py", *TEXTS)


def read_until(process, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return lines[-1]


def ray_job(nodes, command, *arguments):
    ray = [sys.executable, "-u", "-m", "ray.scripts.scripts"]
    return nodes.laptop.start(*ray, "job", command, "--address", DASHBOARD, *arguments, cwd=nodes.project)


def plain_job(nodes, *arguments):
    packages = ["service/stepstream", "workers/stepstream_workers", "proto/stepstream_proto"]
    runtime_env = {"working_dir": ".", "py_modules": [str(ROOT / each) for each in packages]}
    return ray_job(
        nodes, "submit", "--runtime-env-json", json.dumps(runtime_env), "--", nodes.python, *arguments
    )


def live_actors(nodes):
    actors = json.loads(nodes.get(f"{DASHBOARD}/api/v0/actors?limit=1000"))["data"]["result"]["result"]
    return [each for each in actors if each["ray_namespace"] == "stepstream" and each["state"] != "DEAD"]


def test_the_nodes_lack_stepstream_and_the_project(nodes):
    assert "No module named 'stepstream'" in nodes.head.run(nodes.python, "-c", "import stepstream")[1]
    assert nodes.nodes[0].check("ls", nodes.project) == ""


def test_the_laptop_reaches_only_the_dashboard(nodes):
    def reaches(host, ip, port):
        return host.run("bash", "-c", f": </dev/tcp/{ip}/{port}")[0] == 0

    places = [(HEAD, 8265), (HEAD, 6379), (nodes.nodes[0].ip, METRICS_PORT)]
    assert [reaches(nodes.nodes[1], *place) for place in places] == [True, True, True]
    assert [reaches(nodes.laptop, *place) for place in places] == [True, False, False]


def test_a_start_on_nodes_without_stepstream_says_so_and_no_more(nodes):
    serve = sys.executable, "-m", "stepstream", "serve", "/dev/null", f"--address={HEAD}:6379"
    code, output = nodes.head.run(*serve, PYTHONPATH=os.pathsep.join(map(str, SOURCES)))
    [line] = output.splitlines()
    assert code == 1 and line.startswith("error: stepstream is not installed") and "stepstream submit" in line


def test_a_learner_on_another_node_pulls_exact_batches_under_its_own_weights(learner):
    assert learner["seen"] == [0, 1, 2]
    assert learner["node"] not in learner["shards"]


def test_each_worker_sees_only_its_own_gpu_and_nothing_else_loads_jax(nodes, learner):
    large, small = (node.ip for node in nodes.nodes[:2])
    gpus = [[large, "0"], [large, "1"], [small, "0"]]
    assert sorted(learner["jax_imports"]) == gpus
    assert sorted([node, re.match(r"gpu:(\S+)", device)[1]] for node, device in learner["workers"]) == gpus


def test_the_node_whose_gpus_jax_cannot_use_is_named_once(nodes, job, learner):
    log = json.loads(nodes.get(f"{DASHBOARD}/api/jobs/{job}/logs"))["logs"]
    assert log.count(f"workers keep off 1 node: JAX cannot use the GPU of {nodes.nodes[2].ip}") == 1


def test_shards_sit_with_their_workers(learner):
    assert [node for node, _ in learner["workers"]] == [learner["shards"][worker % 2] for worker in range(3)]


def test_a_scrape_has_every_statistic_and_all_that_the_grafana_board_draws(nodes, learner):
    def scrape():
        values = collections.defaultdict(float)
        for family in text_string_to_metric_families(nodes.get(f"http://{HEAD}:{METRICS_PORT}/metrics")):
            for sample in family.samples:
                if sample.labels.get("service") == NAME:
                    name = sample.name.removeprefix("ray_stepstream_")
                    values[name] = values[LABELLED.get(name, name).format(**sample.labels)] = sample.value
        return values["steps_stored"] >= learner["stats"]["steps_stored"] > 0 and values

    values = wait_until(scrape, "the metrics to catch up with the learner's statistics", 90)
    drawn = set(re.findall(r"ray_stepstream_(\w+)", (ROOT / "deploy/grafana.json").read_text()))
    assert len(drawn) > 10
    absent = {"time_disk", "checkpoint_age_s"}  # It neither records nor saves checkpoints.
    assert set(values) >= (drawn | set(learner["stats"])) - absent
    assert values["policy_version"] == 1 <= values["info/step"]
    assert values["agent_return/0"] != values["agent_return/1"]


@pytest.mark.long
def test_a_second_service_shares_the_cluster_but_not_the_name(nodes, job, learner):
    other = plain_job(nodes, "-m", "stepstream", "serve", "run.json", "--set=name=other", *SMALL)
    code, output = finish(submit(nodes, "--no-wait"))
    assert code == 1, output
    assert f"name={NAME} is in use on this cluster by the job {job}" in output
    read_until(other, "other is ready")
    assert "name=other is in use" in finish(submit(nodes, "--no-wait", "--set=name=other"))[1]
    assert "other is ready" in operate(nodes, "logs", "other")
    assert operate(nodes, "stop", "other") == "other has stopped\n"
    code, output = finish(other)
    assert code == 0, output


def test_a_node_lists_services_and_reads_logs_by_the_heads_own_address(nodes, learner):
    assert [each["name"] for each in json.loads(on_head(nodes, "list", "--json"))] == [NAME]
    assert f"{NAME} is ready" in on_head(nodes, "logs", NAME)


def test_a_refusal_on_the_head_reaches_the_laptop(nodes, learner):
    assert operate(nodes, "checkpoint", NAME, code=1).startswith("error: checkpoint needs checkpoint.dir")
    assert f"runs {NAME!r}" in operate(nodes, "status", "--timeout=0", "absent", code=1)


@pytest.mark.long
def test_a_job_that_waits_for_gpus_holds_its_name_until_it_is_stopped(nodes, learner):
    def waiting(gpus):
        options = "--no-wait", "--set=name=waits", f"--learner-gpus={gpus}"
        return finish(submit(nodes, *SMALL, *options, "--", "sleep", "600"))

    code, output = waiting(3)
    assert code == 1 and "the largest has 2 GPUs" in output, output
    code, output = finish(
        submit(nodes, "--set=name=big", "--set=workers={gpus: 1, count: 4}", "--learner-gpus=2", "--", "true")
    )
    assert code == 1 and "and the workers' 4 GPUs are more than the cluster's 5" in output, output
    hog = ray_job(nodes, "submit", "--entrypoint-num-gpus=2", "--submission-id=hog", "--", "sleep", "600")
    read_until(hog, "Running entrypoint")
    assert waiting(2)[0] == 0
    assert re.search(r"^waits +pending", operate(nodes, "list"), re.MULTILINE)
    assert "name=waits is in use" in waiting(2)[1]
    assert operate(nodes, "stop", "waits") == "waits has stopped\n"
    assert finish(ray_job(nodes, "stop", "hog"))[0] == 0
    finish(hog)


def test_either_stop_frees_the_name_and_every_gpu(nodes, job, learner):
    assert len(live_actors(nodes)) >= 6
    assert finish(ray_job(nodes, "stop", job))[0] == 0
    wait_until(lambda: not live_actors(nodes), "the actors to end")

    again = submit(nodes, "--set=workers.gpus=1")
    read_until(again, "is ready")
    on_head(nodes, "stop", NAME)
    code, output = finish(again)
    assert code == 0, output
    wait_until(lambda: not live_actors(nodes), "the actors to end")


@pytest.mark.long
def test_a_job_with_its_learner_is_operated_from_the_laptop_and_resumes(nodes):
    def found(line):
        return json.loads(line.partition("train: ")[2])

    first = submit_team(nodes, "--learner-gpus=1")
    saw = found(read_until(first, "train: "))
    assert (saw["arguments"], saw["rate"], saw["updates"]) == (TEXTS, "0.1", None)
    assert saw["node"] != HEAD and saw["gpus"] in ("0", "1")

    assert operate(nodes, "scale", "--workers=2", "--", TEAM) == f"{TEAM} runs 2 workers\n"
    status = json.loads(operate(nodes, "status", "--json", "--", TEAM))
    assert (status["name"], len(status["workers"])) == (TEAM, 2)
    assert operate(nodes, "checkpoint", "--", TEAM) == f"{nodes.folder}/saved/ckpt-00000002\n"
    assert operate(nodes, "stop", "--", TEAM) == f"{TEAM} has stopped\n"
    assert (nodes.folder / "saved/ckpt-00000003/service.bin").exists()
    code, output = finish(first)
    assert code == 0, output
    log = operate(nodes, "logs", "--follow", "--", TEAM)
    assert "is ready" in log and "train: " in log

    code, output = finish(submit_team(nodes))
    assert code == 3, output
    saw = found(re.search("^train: .*", output, re.MULTILINE)[0])
    assert (saw["updates"], saw["node"], saw["gpus"]) == (7, HEAD, "")
    listed = json.loads(operate(nodes, "list", "--all", "--json"))
    assert [each["state"] for each in listed if each["name"] == TEAM] == ["failed", "succeeded"]
    assert not live_actors(nodes)


def test_a_script_that_starts_its_own_service_gets_no_second_one(nodes):
    code, output = finish(submit(nodes, "--set=workers.gpus=0", "--no-serve", "--", "python", "own.py"))
    assert code == 1 and "--resume cannot reach" in output
    code, output = finish(submit(nodes, "--no-serve", "--", "python", "own.py"))
    assert code == 0, output
    assert f"sampled from {NAME}" in output and "is ready" not in output


def test_a_start_names_the_nodes_that_lack_stepstream_when_the_head_has_it(nodes):
    serve = nodes.python, "-m", "stepstream", "serve", "/dev/null", f"--address={HEAD}:6379"
    with nodes.stepstream_installed():
        [installed] = nodes.folder.glob("venv/lib/*/site-packages/stepstream.pth")
        for node in nodes.nodes:
            node.check("mount", "--bind", "/dev/null", installed)
        for _ in range(8):  # An idle process of Ray's from before the block lacks it too. Each try ends one.
            code, output = nodes.head.run(*serve, "--set=workers={count: 2, envs: 2, gpus: 0}")
            if f"on the node {HEAD} " not in output:
                break
    nodes_named = f"on the node {nodes.nodes[0].ip} ({nodes.python}), nor on 2 other nodes. Install it"
    assert code == 1 and nodes_named in output, output
