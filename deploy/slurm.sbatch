#!/usr/bin/env bash
# Starts Ray on every node of the allocation, and runs one command on the first. With stepstream's
# environment active, on a file system that the nodes share:
#   sbatch deploy/slurm.sbatch stepstream serve deploy/configs/gpu-cluster.yaml
#   sbatch deploy/slurm.sbatch stepstream serve run.yaml --resume -- python learner.py
#   sbatch deploy/slurm.sbatch python train.py
# When Slurm ends the job, the command is stopped before Ray is, so the service saves a last checkpoint.
#SBATCH --job-name=stepstream
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch slurm.sbatch COMMAND..." >&2; exit 2; }

# To end a job, Slurm sends SIGTERM to each step's first process or, at some sites, to all its descendants.
# Ray must outlive that. So SHELTER runs its arguments as an orphan, in a new session, and stands in for them:
# it passes on the first SIGTERM and the exit code, and the whole session is killed when either of the two ends.
SHELTER=$(cat <<'PYTHON'
import contextlib, os, pathlib, re, signal, socket, subprocess, sys, threading

def stop(pid):
    """SIGTERM for a program that handles it. Any other gets a Ctrl-C, on which Python closes its Run."""
    handled = int(re.search(r"SigCgt:\s*(\w+)", pathlib.Path(f"/proc/{pid}/status").read_text())[1], 16)
    if handled >> (signal.SIGTERM - 1) & 1:
        os.kill(pid, signal.SIGTERM)
    else:
        os.killpg(pid, signal.SIGINT)

def kill_session():
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getsid(0):
                os.kill(pid, signal.SIGKILL)

def obey_stand_in():
    with contextlib.suppress(OSError):
        if orphan.recv(1):
            stop(command.pid)
        while orphan.recv(1):  # A second signal would interrupt the last checkpoint.
            pass
    kill_session()

stand_in, orphan = socket.socketpair()
if os.fork():
    orphan.close()
    signal.signal(signal.SIGTERM, lambda *_: stand_in.send(b"!"))
    sys.exit((stand_in.recv(1) or [1])[0])
stand_in.close()
os.setsid()
if os.fork() == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # It may have been inherited as ignored.
    command = subprocess.Popen(sys.argv[1:], process_group=0)
    threading.Thread(target=obey_stand_in, daemon=True).start()
    code = command.wait()
    kill_session()
    with contextlib.suppress(OSError):
        orphan.send(bytes([code if code >= 0 else 128 - code]))
PYTHON
)
sheltered=(python -I -c "$SHELTER")
[ -n "${STEPSTREAM_SHELTERED:-}" ] || STEPSTREAM_SHELTERED=1 exec "${sheltered[@]}" bash "$0" "$@"
unset STEPSTREAM_SHELTERED
trap 'exit 143' TERM

# The token is in ~/.ray, which the nodes share, so that a learner in another job can attach.
ray get-auth-token --generate >/dev/null
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0  # At Ray's own 15, a busy learner starves the workers on its node.

# Slurm runs this script on the first node.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
address=$head_ip:6379
ray_start=(ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")

# In a process group of its own, which the command's Ctrl-C does not reach.
in_background() (
    set -m
    "$@" </dev/null &
)

# Runs on each further node. After a SIGTERM, its Ray stays for as long as the head listens.
join_head() {
    trap : TERM
    "${@:2}" --address="$1:6379" &
    wait $!
    local code=$?
    while kill -0 $! && : <"/dev/tcp/$1/6379"; do sleep 1; done 2>/dev/null
    return $code
}

wait_for_nodes() {
    local deadline=$((SECONDS + 300))
    local count='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
    until : 2>/dev/null <"/dev/tcp/$head_ip/6379" && timeout 60 python -c "$count" "$address" "$1" &>/dev/null; do
        [ $SECONDS -lt $deadline ] || { echo "waited 300 s for $1 Ray nodes at $address" >&2; exit 1; }
        sleep 1
    done
}

in_background "${ray_start[@]}" --head --node-ip-address="$head_ip" --port=6379
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    in_background srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
        "${sheltered[@]}" bash -c "$(declare -f join_head); join_head \"\$@\"" bash "$head_ip" "${ray_start[@]}"
done
[ ${#nodes[@]} = 1 ] || wait_for_nodes "${#nodes[@]}"

RAY_ADDRESS=$address exec "$@"
