import pytest


@pytest.fixture
def make_cluster(make_cluster, tmp_path):
    """Clusters with private disks, whose training loops `programs.finish` can end."""

    def make(ps=2, workers=2, env=(), private_disks=True, **settings):
        env = {"STOP_FILE": str(tmp_path / "shared" / "stop"), **dict(env)}
        return make_cluster(ps, workers, env=env, private_disks=private_disks, directory=tmp_path, **settings)

    return make
