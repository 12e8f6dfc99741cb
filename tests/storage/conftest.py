import pytest

import bmxjax as bmx


@pytest.fixture
def again(tmp_path):
    def save_and_load(result, model=None):
        bmx.save(result, tmp_path / "result.nc")
        return bmx.load(tmp_path / "result.nc", model=model)

    return save_and_load
