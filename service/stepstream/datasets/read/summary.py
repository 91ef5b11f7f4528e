"""What `stepstream inspect` reports: counts, returns and lengths, and what is wrong."""

from __future__ import annotations

import os
from typing import Any

from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.format.manifest import Part, Totals
from stepstream.support.units import counted, short_size


def summarize(catalog: Catalog, *, verify: bool) -> dict[str, Any]:
    """The summary, as plain data. The counts leave out parts that are missing or of the wrong size."""
    manifest, spec, parts = catalog.manifest, catalog.spec, catalog.parts
    faults = catalog.verify() if verify else catalog.faults
    lengths, terminated = Totals.joined(part.lengths for part in parts), sum(p.terminated for p in parts)
    by_agent = zip(*(part.agent_returns for part in parts), strict=False)
    files = manifest.config.get("policy", {}).get("weights")
    gaps = [part.gap for part in parts if part.gap]
    return {
        "path": catalog.store.label,
        "format_version": manifest.format_version,
        "origin": manifest.origin,
        "env": manifest.settings.get("env.id"),
        "policy": manifest.settings.get("policy.id"),
        "seed": manifest.settings.get("seed"),
        "weights_sha256": manifest.weights_sha256,
        "steps": catalog.steps,
        "steps_asked": manifest.chunks * manifest.workers * spec.chunk_steps
        if manifest.origin == "collect"
        else None,
        "gaps": len(gaps),
        "steps_lost": sum(gap.lost for gap in gaps) * spec.chunk_steps,
        "complete": catalog.complete,
        "workers": manifest.workers,
        "lanes": manifest.workers * spec.envs,
        "parts": len(parts),
        "bytes": sum(part.nbytes for part in parts),
        "episodes": lengths.count,
        "terminated": terminated,
        "truncated": lengths.count - terminated,
        "returns": Totals.joined(part.returns for part in parts).describe(),
        "agent_returns": [Totals.joined(own).describe() for own in by_agent],
        "policies": [_policy(parts, *each) for each in enumerate(files if isinstance(files, list) else ())],
        "lengths": lengths.describe(),
        "n_frames": spec.n_frames,
        "columns": manifest.columns,
        "devices": sorted({part.device for part in parts}),
        "libraries": manifest.libraries,
        "verified": verify and not faults,
        "faults": [fault._asdict() for fault in faults],
    }


def _policy(parts: list[Part], version: int, weights: str) -> dict[str, object]:
    returns = Totals.joined(part.policy_returns.get(str(version), Totals()) for part in parts)
    return {
        "policy_version": version,
        "weights": weights,
        "episodes": returns.count,
        "returns": returns.describe(),
    }


def render(s: dict[str, Any]) -> str:
    """A summary as lines of text."""
    unfinished = "" if s["complete"] else " so far"
    if unfinished and s["origin"] == "collect":
        unfinished = f" of {s['steps_asked']:,} (unfinished: collect with --resume)"
    sources = {
        "collect": f"{s['env']}, policy {s['policy']}, weights {s['weights_sha256'][:16]}, seed {s['seed']}",
        "record": f"recorded from {s['env']}, policy {s['policy']}, seed {s['seed']}",
        "write": f"written from {s['env'] or 'episodes'}",
    }
    each = f", {s['bytes'] / s['steps']:.1f} bytes a step" if s["steps"] else ""
    lanes = f"{counted(s['lanes'], 'lane')} of {counted(s['workers'], 'worker')}"
    faults = f"{len(s['faults'])} missing or damaged" if s["faults"] else "not checked"
    not_finite = " (some are NaN or infinite)" if s["episodes"] and s["returns"]["mean"] is None else ""
    rows = {
        "dataset": f"{s['path']} (format {s['format_version']})",
        "source": sources[s["origin"]],
        "steps": f"{s['steps']:,}{unfinished}, in {lanes}",
        **(
            {"gaps": f"{s['gaps']:,}, with {s['steps_lost']:,} steps lost"} if s["origin"] == "record" else {}
        ),
        "size": f"{short_size(s['bytes'])} in {counted(s['parts'], 'part')}{each}",
        "episodes": f"{s['episodes']:,} ended: {s['terminated']:,} terminated, {s['truncated']:,} cut short",
        "returns": _figures(s["returns"]) + not_finite,
        **{f"  agent {agent}": _figures(own) for agent, own in enumerate(s["agent_returns"])},
        **{f"  policy {own['policy_version']}": _policy_line(own) for own in s["policies"]},
        "lengths": _figures(s["lengths"]),
        "columns": ", ".join(f"{name} {kind.removesuffix('[]')}" for name, kind in s["columns"].items()),
        "made with": ", ".join([*s["devices"], *(f"{name} {v}" for name, v in s["libraries"].items())]),
        "checksums": "all match" if s["verified"] else faults,
    }
    # The text comes from a file, and must not reach a terminal as control codes.
    lines = (f"{name:10} {text}" for name, text in rows.items())
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _policy_line(own: dict[str, Any]) -> str:
    episodes, file = counted(own["episodes"], "episode"), os.path.basename(str(own["weights"]))
    return f"{_figures(own['returns'])} in {episodes} of {file}"


def _figures(figures: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {'-' if value is None else f'{value:.6g}'}" for name, value in figures.items())
