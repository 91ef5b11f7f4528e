"""The supervisor, which watches, restarts and scales a service's actors."""
