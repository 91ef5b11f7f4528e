"""Environments of Gymnasium's kind, stepped exactly. Nothing here knows of policies, or of JAX.

    sample    what a copy of the environment shows of itself: its spaces, and what its steps hold
    fields    from what an environment returns to a chunk's leaves
    native    what ALE's and EnvPool's vector environments share
    stepping  some lanes' environments behind one interface, whichever way they reset
    vectors   which simulator suits a VectorEnv
    wrappers  what a worker must know of wrappers, and what it slips in between them

Importing any of these modules imports Gymnasium.
"""
