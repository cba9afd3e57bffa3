import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

# transformers needs tokenizers below 0.24, so it cannot share the project's environment.
REFERENCE = ["transformers==5.27.1", "tokenizers==0.23.3", "huggingface-hub==2.8.0", "numpy==2.5.5"]


@contextmanager
def serving(script, **variables):
    """Gives a function that calls one of the script's, so that its imports are paid for once."""
    command = [sys.executable, Path(__file__).with_name(script)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, text=True, stderr=log, **pipes) as process,
    ):

        def call(name, *arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                pytest.fail(f"{script} ended:\n{log.read()[-5000:]}")
            return json.loads(answer)

        try:
            yield call
        finally:
            process.kill()  # unloading torch takes seconds


@pytest.fixture(scope="module")
def transformers():
    folder = Path(sys.prefix) / "reference" / "+".join(REFERENCE[:2])
    if not folder.exists():
        partial = folder.with_name(f"partial-{os.getpid()}")
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        subprocess.run([*install, "--quiet", "--target", partial, *REFERENCE], check=True)
        partial.rename(folder)
    with serving("reference.py", PYTHONPATH=str(folder)) as call:
        yield call


@pytest.fixture(scope="module")
def megatron():
    with serving("by_itself.py") as call:
        yield call
