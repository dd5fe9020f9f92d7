"""Runs code in a new Python."""

import os
import subprocess
import sys

NUMPY = "import numpy as np; from normkit.numpy import *; x = np.random.default_rng(0).normal(size=(512, 256)); "


def python(code, warnings="error", status=0, **environment):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-W", warnings, "-c", code]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stderr
    return result.stdout.strip()
