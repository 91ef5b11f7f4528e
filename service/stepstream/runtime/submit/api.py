"""Ray's Jobs and State APIs, with a time limit on every request and failures explained."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import requests

from stepstream.errors import ClusterError, ConfigError
from stepstream.runtime.ray import driver
from stepstream.support.waiting import polling
from stepstream_workers.environ import with_variables

if TYPE_CHECKING:
    from ray.job_submission import JobDetails as JobDetails
    from ray.job_submission import JobSubmissionClient

T = TypeVar("T")
_HANDSHAKE_TIMEOUT_S = (5, 120)  # To connect, and for the reply.
_REPLY_TIMEOUT_S = 120
_MOST_LISTED = 10_000  # The State API's own limit.
_QUIET_S = 30
_LAST_LINES_S = 5
_CHATTY_LOGGERS = "ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"
_FIX = "give the URL of the Ray dashboard, such as http://HEAD:8265"


def dashboard_url(address: str | None) -> str:
    """`address` as an http(s) URL."""
    if not address:
        raise ValueError(f"--address is missing; {_FIX}")
    url = address.strip().rstrip("/")
    url = url if "://" in url else f"http://{url}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_port = parts.port is not None or "://" in address
        if parts.scheme in ("http", "https") and parts.hostname and has_port:
            return url
    raise ValueError(f"{address!r} is not the address of Ray's Jobs API; {_FIX}")


class JobsClient:
    """One cluster's Jobs API. Every method raises ClusterError if it cannot be reached or refuses."""

    def __init__(self, address: str | None) -> None:
        self.url = url = dashboard_url(address)
        token = _token_header()
        # The token goes in a header of ours, and Ray would let the address variable override its argument.
        with with_variables({"RAY_API_SERVER_ADDRESS": url, "RAY_AUTH_MODE": "disabled"}):
            sdk = driver.load("ray.job_submission")
            for name in _CHATTY_LOGGERS:
                logging.getLogger(name).setLevel(logging.WARNING)
            headers, self.ray_version = self._handshake(token)
            self._client: JobSubmissionClient = self._call(sdk.JobSubmissionClient, url, headers=headers)
            self._state = driver.load("ray.util.state").StateApiClient(url, headers=dict(headers))

    def start(self, job: str, command: str, runtime_env: Mapping[str, object], **options: object) -> None:
        """Uploads the local files that `runtime_env` names, and submits the job."""
        settings = {"submission_id": job, "entrypoint": command, "runtime_env": runtime_env, **options}
        try:
            self._call(self._client.submit_job, limit_s=1800, **settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray refuses the runtime_env: {error}") from None

    def info(self, job: str) -> JobDetails:
        """The job's state."""
        return self._call(self._client.get_job_info, job)

    def all(self) -> list[JobDetails]:
        """Every job that the cluster remembers."""
        return self._call(self._client.list_jobs)

    def live(self, kind: str, *states: str, **equal: str) -> list[Any]:
        """The cluster's `actors` or `nodes` that are in one of `states`, and have those attributes."""
        common, found = driver.load("ray.util.state.common"), []
        for state in states:  # One at a time, since Ray filters by state before it cuts a long list.
            filters = [(key, "=", value) for key, value in {"state": state, **equal}.items()]
            options = common.ListApiOptions(limit=_MOST_LISTED, timeout=_REPLY_TIMEOUT_S, filters=filters)
            found += self._call(self._state.list, common.StateResource(kind), options, False)
        return found

    def log(self, job: str) -> str:
        """What the job has printed so far."""
        return self._call(self._client.get_job_logs, job)

    def stop(self, job: str) -> None:
        """Has Ray signal the job, and returns at once."""
        self._call(self._client.stop_job, job)

    def wait(self, job: str, timeout_s: float) -> bool:
        """Waits for the job to end, and returns whether it has."""
        return any(self.info(job).status.is_terminal() for _ in polling(timeout_s, pause_s=0.2))

    def follow(self, job: str, write: Callable[[str], None], report: Callable[[str], None]) -> JobDetails:
        """Writes the job's log once, even across a broken connection. Returns its final state.

        While the job is pending, `report` is told why now and then.
        """

        async def watch() -> JobDetails:
            relaying = asyncio.create_task(self._relay(job, write))
            while not (await asyncio.wait([relaying], timeout=_QUIET_S))[0]:
                info = self.info(job)  # This also notices a head that has frozen.
                if info.status == "PENDING":
                    report(f"the job is still pending. Ray says: {info.message}")
                if info.status.is_terminal():
                    await asyncio.wait([relaying], timeout=_LAST_LINES_S)
                    return info
            return relaying.result()

        return asyncio.run(watch())

    async def _relay(self, job: str, write: Callable[[str], None]) -> JobDetails:
        """`follow`, but it waits for ever on a connection that stays open and says nothing."""
        written = 0
        while True:
            seen = 0  # Each connection starts at the log's first line.
            with contextlib.suppress(RuntimeError, ConnectionResetError, aiohttp.ClientError):
                async for text in self._client.tail_job_logs(job):
                    seen += len(text)
                    if seen > written:
                        write(text[written - seen :])
                        written = seen
            if (info := self.info(job)).status.is_terminal():
                return info
            await asyncio.sleep(1)

    def _handshake(self, token: dict[str, str]) -> tuple[dict[str, str], str]:
        """The headers that the cluster accepts, and its version of Ray. It may want no token."""
        for headers in (token, {}):
            try:
                reply = requests.get(f"{self.url}/api/version", headers=headers, timeout=_HANDSHAKE_TIMEOUT_S)
                if reply.status_code not in (401, 403):
                    reply.raise_for_status()
                    return headers, reply.json()["ray_version"]
            except (requests.ConnectionError, requests.Timeout):
                raise self._no_answer() from None
            except (KeyError, TypeError, requests.RequestException) as error:
                raise ClusterError(
                    f"{self.url} does not answer as Ray's Jobs API ({error}); {_FIX}"
                ) from None
        raise ClusterError(
            f"the cluster at {self.url} wants a token, and this process has none or the wrong one; "
            "set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head"
        )

    def _call(
        self, method: Callable[..., T], *args: object, limit_s: float = _REPLY_TIMEOUT_S, **kwargs: object
    ) -> T:
        try:
            return driver.in_background(lambda: method(*args, **kwargs)).result(limit_s)
        except (
            ConnectionError,
            TimeoutError,
            requests.ConnectionError,
            driver.load("ray.util.state.exception").ServerUnavailable,
        ):
            raise self._no_answer() from None
        except (
            RuntimeError,
            requests.RequestException,
            driver.load("ray.exceptions").RayError,
            driver.load("ray.util.state.exception").RayStateApiException,
        ) as error:
            raise ClusterError(f"the cluster at {self.url} refused a request: {error}") from None

    def _no_answer(self) -> ClusterError:
        return ClusterError(
            f"no Jobs API answers at {self.url}; {_FIX}. "
            "It listens only on the head's loopback unless `ray start` had --dashboard-host"
        )


def _token_header() -> dict[str, str]:
    """The user's token, from the places that Ray documents and in its order."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return {}
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        path = Path(named or "~/.ray/auth_token").expanduser()
        token = path.read_text() if named or path.exists() else ""
    return {"Authorization": f"Bearer {token.strip()}"} if token.strip() else {}
