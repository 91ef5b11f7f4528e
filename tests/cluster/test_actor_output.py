"""The copying of an embedded Ray's logs."""

import contextlib
import io
import threading

from stepstream.runtime.ray.actor_output import follow_logs


def test_a_line_that_cannot_be_encoded_holds_up_no_other(tmp_path):
    (tmp_path / "worker-a-7.out").write_text("before\n64 × 64\nafter\n", encoding="utf-8")
    shown, ended = io.BytesIO(), threading.Event()
    ended.set()
    with contextlib.redirect_stdout(stream := io.TextIOWrapper(shown, encoding="ascii")):
        follow_logs(tmp_path, ended)
    stream.flush()
    assert shown.getvalue() == b"(pid=7) before\n(pid=7) after\n"
