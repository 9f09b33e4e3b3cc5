import re
import subprocess
import sys

from support import TESTS

EXAMPLES = TESTS.parent / "examples"


def test_the_digits_model_learns():
    output = subprocess.run([sys.executable, EXAMPLES / "digits.py"], capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 94
