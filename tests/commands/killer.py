"""Runs commands, each time killed at a random moment, until they have been killed 20 times or finish.

It forks after its imports, so that a kill falls in autoseg's own work. It prints how often each was killed.
"""

import json
import os
import random
import signal
import sys
import time

import autoseg
from autoseg.cli import main
from autoseg.core import stopping

autoseg.plan, autoseg.train, autoseg.predict, autoseg.select  # noqa: B018
stopping.CHECKPOINT_SECONDS = (0.15, 0.15)
rng = random.Random(0)


def finishes(command, seconds):
    if not (child := os.fork()):
        main(command)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if (ended := os.waitpid(child, os.WNOHANG))[0]:
            assert ended[1] == 0, command
            return True
        time.sleep(0.002)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return False


kills = []
for command, longest in json.loads(sys.argv[1]):
    kills.append(next((n for n in range(20 if longest else 0) if finishes(command, rng.uniform(0, longest))), 20))
    assert finishes(command, 300)
print(json.dumps(kills))
