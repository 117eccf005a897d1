import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.rehearsal import pretend


@pytest.fixture(scope="package")
def cuda(tmp_path_factory):
    """`cuda(function, *args)` runs it in one shared process in which vLLM sees H100s. That grows to over 3 GB."""
    context, scratch = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("cuda")
    with ProcessPoolExecutor(1, context, pretend.install, (scratch,)) as pool:
        yield lambda function, *args, **kwargs: pool.submit(pretend.call, function, *args, **kwargs).result()
