"""The versions of suites, which are checked in `stepstream_workers.loading`."""

from stepstream_workers.loading.versions import check_version, package_name

__all__ = ["check_version", "package_name"]
