"""`workers.gpus: auto` on nodes with several GPUs each, which are only declared."""

from pathlib import Path

import pytest
from ray_nodes import HEAD, RayNodes, can_make_nodes, finish

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not can_make_nodes(), reason="needs the right to make network namespaces, and iproute2"
    ),
]

TESTS = Path(__file__).parents[1]
START = """
import collections, sys, time
import stepstream
from service_rig import config, kill, wait_until

def workers_by_card():
    stats = run.stats()
    workers = [each for each in (*stats.workers, *stats.eval_workers) if each.state in ("running", "held")]
    return sorted(collections.Counter((each.node, each.device) for each in workers).values())

workers = {"count": 2, "max_count": int(sys.argv[2]), "gpus": "auto"}
run = stepstream.start(config(workers=workers, replay={"mode": "queue"}), address=sys.argv[1])
assert workers_by_card() == [1, 1], run.stats()
"""
ONE_NODE = """
run.scale(workers=4)
assert workers_by_card() == [2, 2]
run.scale(workers=2)
time.sleep(1)  # for Ray to log a death, if it saw one
print("now a kill", flush=True)
kill(run.stats().workers[1].pid)
wait_until(lambda: run.stats().worker_restarts and run.stats().live_workers == 2)
assert workers_by_card() == [1, 1]

import ray
ray_stays = stepstream.runtime.ray.open_cluster()
run.close()
wait_until(lambda: ray.available_resources().get("GPU") == 2)
"""
NODE_LOST = """
print("lose", (lost := run.stats().workers[1].node), flush=True)
wait_until(lambda: (worker := run.stats().workers[1:]) and worker[0].node not in ("", lost), 240)
wait_until(lambda: workers_by_card() == [1, 1])
"""


def start(nodes, host, script, max_count):
    path = f"{TESTS}:{TESTS}/service"
    return host.start(nodes.python, "-c", START + script, f"{HEAD}:6379", str(max_count), PYTHONPATH=path)


def test_every_card_is_used_through_a_restart_and_scaling_and_is_then_given_back(tmp_path):
    with RayNodes(tmp_path, gpus=[2]) as nodes, nodes.stepstream_installed():
        code, output = finish(start(nodes, nodes.nodes[0], ONE_NODE, 4))  # where the workers' pids hold
    assert code == 0, output
    assert "died" not in output.partition("now a kill")[0] and "worker 1 has restarted" in output


@pytest.mark.long
def test_a_worker_whose_card_is_lost_moves_to_another(tmp_path):
    with RayNodes(tmp_path, gpus=[2, 2], missed_checks=5) as nodes, nodes.stepstream_installed():
        driver = start(nodes, nodes.head, NODE_LOST, 8)
        lost = next(line for line in driver.stdout if line.startswith("lose ")).split()[1]
        next(node for node in nodes.nodes if node.ip == lost).close()
        code, output = finish(driver)
    assert code == 0, output
