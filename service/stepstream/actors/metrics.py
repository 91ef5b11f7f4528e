"""Statistics as Prometheus gauges, `ray_stepstream_<name>{service=...}`, on Ray's metrics port."""

from __future__ import annotations

from collections.abc import Mapping

from ray.util.metrics import Gauge


class Metrics:
    def __init__(self, service: str) -> None:
        self._tags = {"service": service}
        self._gauges: dict[str, Gauge] = {}

    def set(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"stepstream_{name}", name.replace("_", " "), ("service",))
            self._gauges[name].set(value, self._tags)
