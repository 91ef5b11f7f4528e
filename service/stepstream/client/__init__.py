"""The parts behind `Run`: sampling, prefetching, reading chunks, and watching the service."""
