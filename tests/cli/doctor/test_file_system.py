import pytest

from payonce.cli.doctor import storage as file_system
from tests.cli.doctor.support import list_findings, set_settings


@pytest.fixture
def write_mounts(tmp_path, monkeypatch):
    monkeypatch.setattr(file_system, "MOUNT_TABLE", tmp_path / "mounts")

    def write_mounts(*mounts):
        lines = [f"device {tmp_path}/{path} {mount_type} rw 0 0\n" for path, mount_type in mounts]
        file_system.MOUNT_TABLE.write_text("device / ext4 rw 0 0\n" + "".join(lines))

    return write_mounts


@pytest.mark.parametrize("mount_type", ["nfs4", "cifs", "fuse.gcsfuse"])
def test_directory_on_a_network_mount_is_a_warning(write_mounts, mount_type):
    write_mounts((r"shared\040data", mount_type))
    set_settings(dir="shared data/payonce")
    (finding,) = list_findings("warning")
    assert f"network file system ({mount_type})" in finding


def test_symlink_to_a_network_mount_is_a_warning(write_mounts, tmp_path, data_directory):
    (tmp_path / "shared").mkdir()
    data_directory.symlink_to(tmp_path / "shared")
    write_mounts(("shared", "nfs"))
    assert len(list_findings("warning")) == 1


@pytest.mark.parametrize(
    "mounts",
    [[("", "nfs"), ("home", "ext4")], [("home", "nfs"), ("home", "tmpfs")], [("ho", "nfs")]],
    ids=["nested", "overmounted", "prefix"],
)
def test_directory_on_a_local_mount_is_no_warning(write_mounts, mounts):
    write_mounts(*mounts)
    assert list_findings("warning") == []
