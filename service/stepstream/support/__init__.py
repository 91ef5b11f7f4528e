"""Small helpers that know nothing of replay or Ray: arguments, units, waiting, locks, redaction."""
