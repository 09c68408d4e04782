"""The directory of names and the admin API's rules, on disk and on Redis."""

import sqlite3
import time
from contextlib import closing
from uuid import UUID

import pytest

from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.tenants.callers import CallerResolver, Identity
from payonce.tenants.names import StoredName, build_stored_name
from payonce.utils.concurrency import run_sync
from tests.backends.support import open_ready_store, wait_for_recovery
from tests.redis_server import RedisServer


def test_a_caller_is_named_at_each_level_and_no_key_is_kept(store):
    callers = CallerResolver(KeyedDigests(bytes(32)), store.names)
    aliases = {"team": "Søk"}
    caller = callers.resolve_caller(
        Identity("sk-secret-1234", key="c0" * 32, team=7, tags=["a\ud800"], aliases=aliases)
    )
    callers.run_maintenance()
    assert run_sync(store.names.get_all()) == {
        caller.tenant: StoredName("tenant", "…1234"),
        caller.key: StoredName("key", "…c0c0c0c0"),
        caller.team: StoredName("team", "7", "Søk"),
        caller.tags[0]: StoredName("tag", "a?"),
        f"{caller.team}:{caller.tenant}": StoredName("tenant_link", caller.team),
    }


@pytest.mark.parametrize("tenant", ["507f1f77bcf86cd799439011", str(UUID(int=7)), UUID(int=7).hex])
def test_a_tenants_id_is_not_taken_for_a_key(tenant):
    assert build_stored_name("tenant", tenant, None).display_name == tenant


def test_a_full_level_drops_its_oldest_names_and_leaves_other_levels(store, monkeypatch):
    monkeypatch.setattr(f"{type(store.names).__module__}.MAX_NAMES_PER_LEVEL", 3)
    run_sync(store.names.add({"team": StoredName("team", "search")}))
    for tag in "abcade":
        run_sync(store.names.add({tag: StoredName("tag", tag)}))
        time.sleep(0.002)
    assert run_sync(store.names.get_all()).keys() == {"team", "a", "d", "e"}


def find_digests(store, *display_names, digests=(), level="tag"):
    return set(run_sync(store.names.find_names(level, digests, display_names)))


def test_find_names_matches_a_digest_or_a_display_name_at_one_level(store):
    assert find_digests(store, "søk") == set()
    names = {
        "by-alias": StoredName("tag", "1", "søk"),
        "by-id": StoredName("tag", "søk"),
        "empty-alias": StoredName("tag", "søk", ""),
        "other-alias": StoredName("tag", "søk", "ads"),
        "other-level": StoredName("team", "søk"),
    }
    run_sync(store.names.add(names))
    assert find_digests(store, "søk") == {"by-alias", "by-id", "empty-alias"}
    assert find_digests(store, digests=("other-alias", "other-level", "?")) == {"other-alias"}


def test_find_names_follows_renames_evictions_and_deletions(store, monkeypatch):
    monkeypatch.setattr(f"{type(store.names).__module__}.MAX_NAMES_PER_LEVEL", 3)
    for digest, alias in ("ax", "bx", "cx", "by", "dx"):
        run_sync(store.names.add({digest: StoredName("tag", digest, alias)}))
        assert digest in find_digests(store, alias)
        time.sleep(0.002)
    run_sync(store.names.delete(["c"]))
    assert (find_digests(store, "x"), find_digests(store, "y")) == ({"d"}, {"b"})


def test_find_names_reads_a_rename_by_an_earlier_release(settings, redis, store):
    run_sync(store.names.add({"a": StoredName("tag", "x"), "b": StoredName("tag", "x")}))
    assert find_digests(store, "x") == {"a", "b"}
    if redis:
        redis.client.hset(f"{settings.redis_prefix}:{{budget}}:names", "b", '["tag","x","y"]')
    else:
        with closing(sqlite3.connect(settings.dir / "names.db")) as db:
            db.executescript("DROP INDEX by_name; UPDATE names SET alias = 'y' WHERE digest = 'b'")
    assert (find_digests(store, "x"), find_digests(store, "y")) == ({"a"}, {"b"})


def test_find_names_matches_escaped_characters_among_many_names(store):
    names = {str(number): StoredName("tag", f'"%\\\n/{number}') for number in range(3000)}
    run_sync(store.names.add(names))
    digests = {"0", "1000", "2000", "2999"}
    assert find_digests(store, *(names[digest].id for digest in digests)) == digests


def test_rules_reach_other_workers_and_outlive_a_rebuild(settings, store):
    for key, rule in (("a", "1"), ("b", "2"), ("a", None)):
        run_sync(store.rules.put(key, rule))
    run_sync(store.budget.rebuild([]))
    with open_ready_store(settings) as other:
        assert run_sync(other.rules.get_all()) == {"b": "2"}


@pytest.mark.slow
def test_a_worker_puts_back_the_rules_that_redis_has_lost(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        settings = Settings(dir=tmp_path, redis_url=server.url)
        with open_ready_store(settings) as store:
            run_sync(store.rules.put("a", "1"))
            run_sync(store.rules.get_all())
            server.client.flushall()
            wait_for_recovery(store)
            assert run_sync(store.rules.get_all()) == {"a": "1"}
        with open_ready_store(settings) as new:
            assert run_sync(new.rules.get_all()) == {"a": "1"}


@pytest.mark.slow
def test_a_machines_copy_of_the_rules_goes_back_only_to_the_server_that_had_them(tmp_path):
    with RedisServer(tmp_path / "redis") as server, RedisServer(tmp_path / "other") as other:
        settings = Settings(dir=tmp_path, redis_url=server.url)
        with open_ready_store(settings) as store:
            run_sync(store.rules.put("a", "1"))
            run_sync(store.rules.get_all())
        server.client.flushall()
        with open_ready_store(Settings(dir=tmp_path, redis_url=other.url)) as elsewhere:
            assert run_sync(elsewhere.rules.get_all()) == {}
        with open_ready_store(settings) as store:
            assert store.rules.get_last_known() == run_sync(store.rules.get_all()) == {"a": "1"}
        with open_ready_store(settings, dir=tmp_path / "new") as new:
            assert run_sync(new.rules.get_all()) == {"a": "1"}
