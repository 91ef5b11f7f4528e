"""Errors that pass are outlasted, and those that do not end the job at once."""

import errno
import http.server
import logging
import os
import socket
import threading
from types import SimpleNamespace

import pytest
from making import PLAIN, files, make, oracle_of, rows
from pyarrow import fs

from stepstream import open_dataset
from stepstream.datasets.format import store as store_module
from stepstream.datasets.format.store import PendingFile, Store, is_transient
from stepstream.errors import WriteFailed

PASSING = [(500, "InternalError"), (503, "SlowDown"), (502, "BadGateway"), "no answer", "answer lost"]


@pytest.fixture
def s3(monkeypatch):
    """Moto, on loopback, behind a server that fails each request for which `s3.fault(request)` says how."""
    moto = pytest.importorskip("moto.server")
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    backend = moto.create_backend_app("s3")
    assert backend.test_client().put("/bucket").status_code == 200
    s3 = SimpleNamespace(fault=lambda request: None, requests=0)

    @Request.application
    def flaky(request):
        s3.requests += 1
        fault = s3.fault(request)
        if fault in (None, "answer lost"):
            response = Response.from_app(backend, request.environ, buffered=True)
        else:
            request.get_data()
            response = Response(f"<Error><Code>{fault[1]}</Code></Error>", fault[0])
        if isinstance(fault, str):
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    with make_server("127.0.0.1", 0, flaky) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # PyArrow repeats a request for some seconds itself. Without that, each fault reaches the Store.
        system = fs.S3FileSystem(
            access_key="name",
            secret_key="secret",
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{server.server_port}",
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        by_url = SimpleNamespace(from_uri=lambda url: (system, url.removeprefix("s3://")))
        monkeypatch.setattr(store_module, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": by_url}))
        s3.url = f"s3://bucket/{os.urandom(4).hex()}"
        yield s3
        server.shutdown()


def test_a_collection_and_its_readers_outlast_errors_of_s3(s3, tmp_path, caplog):
    s3.fault = lambda request: None if s3.requests % 9 else PASSING[s3.requests // 9 % len(PASSING)]
    make(s3.url, PLAIN, 4)
    data = open_dataset(s3.url)
    data.verify()
    for batch in data.steps():
        oracle_of(PLAIN).check(batch)
    assert len(data) == 256 and data.complete
    for what in "upload a file", "name ", "read part":
        assert f"cannot {what}" in caplog.text
    s3.fault, store = lambda request: None, Store(s3.url)
    want = files(make(tmp_path, PLAIN, 4))
    assert {name: store.sha256(name) for name in store.sizes() if "_draft" not in name} == want


@pytest.mark.parametrize("fault", [(503, "ServiceUnavailable"), "answer lost"])
def test_any_one_request_may_fail(s3, fault):
    def use():
        store.write("file", [data := os.urandom(8)], "0")
        assert (store.read("file"), store.sizes()["file"], store.has("file")) == (data, 8, True)

    store = Store(s3.url)
    use()
    for failing in range(1, s3.requests + 1):
        s3.requests, s3.fault = 0, lambda request, failing=failing: fault if s3.requests == failing else None
        use()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((403, "AccessDenied"), "ACCESS_DENIED"),
        ((404, "NoSuchBucket"), "NO_SUCH_BUCKET"),
        ((507, "Full"), "507"),
    ],
)
def test_a_lasting_error_is_not_tried_again(s3, caplog, fault, cause):
    s3.fault = lambda request: fault
    with pytest.raises(OSError, match=cause) as raised:
        Store(s3.url).write("file", [b"x"], "0")
    assert not is_transient(raised.value) and "trying again" not in caplog.text


def test_a_server_that_never_answered_is_not_waited_for(s3):
    s3.fault = lambda request: "no answer"
    with pytest.raises(OSError, match="NETWORK_CONNECTION"):
        Store(s3.url).sizes()
    assert s3.requests == 1


def test_an_outage_ends_in_its_own_error_and_no_advice_to_delete(s3, monkeypatch):
    data = open_dataset(make(s3.url, PLAIN, 1))
    monkeypatch.setattr(store_module, "RETRY_FOR_S", 0.1)
    s3.fault = lambda request: (503, "SlowDown") if ".parquet" in request.path else None
    for read in data.verify, lambda: next(data.steps()):
        with pytest.raises(OSError, match="503") as raised:
            read()
        with pytest.raises(WriteFailed) as failed, Store(s3.url).writing():
            raise raised.value
        assert is_transient(raised.value) and failed.value.is_transient


@pytest.mark.parametrize(("status", "passes"), [(503, True), (500, True), (429, True), (403, False)])
def test_an_outage_of_gcs_is_reported_and_ends_in_its_own_error(monkeypatch, caplog, status, passes):
    class Failing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(store_module, "RETRY_FOR_S", 0.1)
    monkeypatch.setattr(store_module, "_GCS_RETRY_S", 0.1)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"gs://anonymous@bucket/data?scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        with pytest.raises(OSError) as raised:
            open_dataset(url)
        server.shutdown()
    assert is_transient(raised.value) == ("trying again" in caplog.text) == passes


def test_a_file_that_failed_to_sync_is_written_afresh(plain, tmp_path, monkeypatch):
    fsync, faults = os.fsync, [errno.ESTALE, errno.EIO]

    def failing(descriptor):
        if faults:
            os.ftruncate(descriptor, 0)  # as after a real failure, the bytes are gone
            raise OSError(faults.pop(), "the server went away")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    Store(tmp_path).write("file", iter([b"a", b"b"]), "0")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"ab")]

    # A part is too large to keep for that, so its error goes to whoever can restart the worker.
    folder = make(tmp_path / "data", PLAIN, 1)
    create = PendingFile.__init__

    def fail_the_next_part(file, store, owner):
        faults.extend([errno.ESTALE] * (owner == "1"))
        create(file, store, owner)

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(PendingFile, "__init__", fail_the_next_part)
        make(folder, PLAIN, 2, resume=True)
    assert is_transient(raised.value)
    assert rows(make(folder, PLAIN, 8, resume=True)) == rows(plain)
