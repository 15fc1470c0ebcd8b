import subprocess
import sys

from tests.integrations.django_site import environment


def test_an_applications_own_tests_pass(tmp_path):
    command = [sys.executable, "-m", "django", "test", "tests.integrations.django_site.cases"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert "Ran 0 tests" not in done.stderr
