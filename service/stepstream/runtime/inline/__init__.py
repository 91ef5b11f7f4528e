"""`backend: inline`: a service's plain objects in the calling process, with no actor and no Ray.

Nothing runs between a learner's calls. Workers step when it needs data, in an order that depends only on how
far each has come, so a run repeats from its seed.
"""
