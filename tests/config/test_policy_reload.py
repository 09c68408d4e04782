import pytest

from payonce import ConfigError, PayOnceMiddleware, Settings
from payonce.config.policy_file import PolicyFileWatcher, load_policy

VALID_POLICY = "budgets: [{per: team, limit: 5}]\n"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(VALID_POLICY)
    return path


def create_watcher(path):
    errors = []
    return PolicyFileWatcher(
        path, load_policy(path), lambda _, detail: errors.append(detail)
    ), errors


def count_reloads(watcher):
    return sum(watcher.reload_if_changed() for _ in range(4))


def test_an_edit_is_read_once(path):
    watcher, errors = create_watcher(path)
    assert count_reloads(watcher) == 0
    path.write_text(VALID_POLICY.replace("5", "77"))
    assert (count_reloads(watcher), watcher.current.budgets[0].limit, errors) == (1, 77, [])


def test_a_swapped_symlink_triggers_a_reload(path, tmp_path):
    link = tmp_path / "link.yaml"
    link.symlink_to(path)
    watcher, _ = create_watcher(link)
    count_reloads(watcher)
    (tmp_path / "new.yaml").write_text("{}")
    link.unlink()
    link.symlink_to(tmp_path / "new.yaml")
    assert (count_reloads(watcher), watcher.current.budgets) == (1, ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgets: [{per: teem, limit: 5}]", "'teem' is not one of"),
        ("budgets: [{per: team, limit: 5, period: year}]", "'year' is not one of"),
        ("budgets: [{per: team, limit: -5}]", "budgets.0.limit"),
        ("budgets: [{per: team, limit: 5, nmae: a}]", "unknown key 'nmae'"),
        ("budgets: [{per: team, limit: 5, name: ''}]", "name is blank"),
        ("budgets: [{per: team, limit: 5, model: 'gpt-5*, o3'}]", "give one pattern"),
        ("budgets: [{per: team", "line 1"),
        ("", "empty"),
        ("\n", "empty"),
        (None, "No such file"),
    ],
)
def test_an_invalid_edit_is_reported_once_without_replacing_the_policy(path, text, cause):
    watcher, errors = create_watcher(path)
    before = watcher.current
    path.unlink() if text is None else path.write_text(text)
    assert (count_reloads(watcher), watcher.current) == (0, before)
    assert [cause in error for error in errors] == [True]
    path.write_text(VALID_POLICY.replace("5", "6"))
    assert count_reloads(watcher) == 1


@pytest.mark.parametrize("text", ["", " \r\n", "\ufeff"])
def test_a_blank_policy_file_stops_start_up(path, tmp_path, text):
    path.write_text(text)
    with pytest.raises(ConfigError, match=r"empty; write \{\} for no policy"):
        PayOnceMiddleware(None, settings=Settings(dir=tmp_path, policy_file=path))
