"""Running `serve`, `collect` and learners on a cluster, and operating them, through Ray's dashboard."""
