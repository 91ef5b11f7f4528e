"""What runs a service: Ray (`ray`, `submit`) or the calling process (`inline`)."""
