import os
import shutil
import tempfile

import pytest

from haloconv import _backends

pytest.register_assert_rewrite("runners")


def pytest_addoption(parser):
    parser.addoption(
        "--examples", type=int, default=8, help="random cases for each kernel family on a card; others get more"
    )


def pytest_configure(config):
    """Workers of pytest-xdist inherit the environment, and so share one cache of compiled kernels."""
    os.environ.pop("HALOCONV_KERNEL", None)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the reference: the workers fill the cores already
    if not os.environ.get("HALOCONV_CACHE_DIR"):
        folder = os.environ["HALOCONV_CACHE_DIR"] = tempfile.mkdtemp(prefix="haloconv-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def one_thread():
    """For whole models: OpenMP's threads wait for each other at every operator, and other workers hold the cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not _backends.load("cuda").device_count():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))
