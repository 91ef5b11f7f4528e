"""Writing datasets: by `collect`, as a recording, or from outside episodes."""
