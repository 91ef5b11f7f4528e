"""The ChunkSource for host environments: those of Gymnasium's kind, which run outside JAX.

    lanes        a worker's copies of the environment, as `stepstream_workers.simulators`, in groups
    rules        the environment and the policy, built, and their Spec
    agents       a Policy or a HostPolicy, acting for some lanes
    own_globals  the global generators and settings that a source keeps to itself
    source       the loop that joins them, and fills chunks

Importing any of these modules imports Gymnasium.
"""
