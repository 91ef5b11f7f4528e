"""A program that runs one `stepstream` command, and prints its result as one line of JSON.

It runs on a cluster's head for a command that was given the dashboard's URL. A job's log mixes both streams
with Ray's own lines, so they are kept apart here. Its first argument is the width of the user's terminal.
"""

import json
import os
import subprocess
import sys

from stepstream.runtime.submit.inventory import MARK

if __name__ == "__main__":
    command = [sys.executable, "-m", "stepstream", *sys.argv[2:]]
    done = subprocess.run(command, env=os.environ | {"COLUMNS": sys.argv[1]}, capture_output=True, text=True)
    print("\n" + MARK + json.dumps({"code": done.returncode, "out": done.stdout, "err": done.stderr}))
