"""Runs the seeds that the command line names. With --record, the workers record too."""

import sys

from simulation.machine import simulated
from simulation.schedule import run

first, *stop = (int(word) for word in sys.argv[1:] if word != "--record")
with simulated():
    for seed in range(first, *stop or [first + 1]):
        run(seed, trace=None if stop else print, records="--record" in sys.argv)
print("passed")
