"""A worker's process: a source, a sink, and the threads that keep it in touch."""
