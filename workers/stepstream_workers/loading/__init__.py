"""How a job reaches a worker: ids, the job itself, and its pickling."""
