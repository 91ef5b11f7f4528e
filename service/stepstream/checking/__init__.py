"""Tries a config's environment and policy in this process, with no cluster. Importing this imports JAX."""

from stepstream.checking.checker import check
from stepstream.checking.findings import Finding
from stepstream.checking.report import CheckError, Report

__all__ = ["CheckError", "Finding", "Report", "check"]
