"""stepstream."""
