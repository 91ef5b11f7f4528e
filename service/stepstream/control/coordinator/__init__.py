"""The coordinator, which hands out weights and carries requests to the supervisor."""
