import pytest
import torch.distributed as dist

import distfuse


@pytest.fixture
def world():
    return distfuse.init()


@pytest.fixture
def folder(tmp_path):
    paths = [tmp_path]
    dist.broadcast_object_list(paths)
    return paths[0]
