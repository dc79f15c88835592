import pytest
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@pytest.fixture(scope="session")
def meshes():
    """Every rank takes part in making each. A test on fewer than four is skipped by the others."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return {"two": DeviceMesh("cpu", [0, 1]), "three": DeviceMesh("cpu", [0, 1, 2]), "grid": grid}


@pytest.fixture(scope="session", autouse=True)
def _before_any_rank_skips(meshes):
    pass


def _joined(mesh):
    if mesh.get_coordinate() is None:
        pytest.skip("this rank is not in the mesh")
    return mesh


@pytest.fixture
def two(meshes):
    return _joined(meshes["two"])


@pytest.fixture
def three(meshes):
    return _joined(meshes["three"])


@pytest.fixture
def grid(meshes):
    return meshes["grid"]
