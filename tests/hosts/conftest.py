import shutil

import parts
import pytest


@pytest.fixture
def folder(request):
    """Room for a test's disks, which the temporary folder may lack. It stays if the test fails."""
    path = parts.PARTS / "machines" / "".join(filter(str.isalnum, request.node.name))[-60:]
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    failures = request.session.testsfailed
    yield path
    if request.session.testsfailed == failures:
        shutil.rmtree(path)
