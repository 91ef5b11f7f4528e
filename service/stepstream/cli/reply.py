"""A program that runs one `stepstream` command, and prints its result as one line of JSON.

It runs on a cluster's head for a command that was given the dashboard's URL. A job's log mixes both streams
with Ray's own lines, so they are kept apart here.
"""

import contextlib
import io
import json
import os
import sys

from stepstream.cli import main
from stepstream.runtime.submit.inventory import MARK

if __name__ == "__main__":
    os.environ["COLUMNS"] = sys.argv.pop(1)
    out, err, code = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as end:
            code = end.code
    print("\n" + MARK + json.dumps({"code": code or 0, "out": out.getvalue(), "err": err.getvalue()}))
