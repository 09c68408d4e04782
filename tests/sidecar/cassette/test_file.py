"""Damaged, edited and shared cassette files."""

import codecs
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from payonce.sidecar.cassette.cassette import Cassette, CassetteOptions
from payonce.sidecar.cassette.file import CassetteFile, RecordedRequest, RecordedResponse, Recording
from payonce.utils.errors import ConfigError
from tests.sidecar.cassette.harness import read_lines
from tests.support import build_chat_body


def build_recording(text):
    request = RecordedRequest("openai", "POST", "/v1/chat/completions", body=build_chat_body(text))
    body = msgspec.json.encode({"choices": [{"message": {"content": f"Recorded {text}"}}]})
    return Recording(1, request, RecordedResponse(200, "application/json", msgspec.Raw(body)))


def encode_line(text):
    return msgspec.json.encode(build_recording(text))


def read_prompts(path):
    return [line["request"]["body"]["messages"][0]["content"] for line in read_lines(path)]


def load_cassette(path, **options):
    return Cassette(CassetteOptions(path, **options), {}, 1 << 20)


def test_file_saved_by_an_editor_is_loaded_and_extended(open_run, cassette_path):
    cassette_path.write_bytes(
        codecs.BOM_UTF8 + b"%b\r\n\r\n \r\n%b" % (encode_line("a"), encode_line("é"))
    )
    with open_run() as run:
        texts = [run.get_text(prompt) for prompt in "aéc"]
    assert texts[:2] == ["Recorded a", "Recorded é"]
    with open_run(is_replay=True) as run:
        assert [run.get_text(prompt) for prompt in "aéc"] == texts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (encode_line("a")[:-9], "truncated"),
        (b"<<<<<<< HEAD", "malformed"),
        (b"[]", "Expected `object`"),
        (b'{"version": 1}', "missing required field `request`"),
        (b'{"version": 2}', "its version is 2"),
        (encode_line("a").replace(b"200", b"0"), "response.status"),
        (encode_line("a").replace(b"Recorded", b"\xe9"), "utf-8"),
        (encode_line("a").decode().encode("utf-16"), "UTF-16"),
        (encode_line("a").replace(b'"a"', b"[" * 200 + b"]" * 200), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_line_is_reported_with_its_number(cassette_path, line, cause):
    content = b"%b\n\n%b\n%b\n" % (encode_line("first"), line, encode_line("last"))
    cassette_path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"llm.jsonl, line 3, .*{cause}"):
        load_cassette(cassette_path, prune=True)
    assert cassette_path.read_bytes() == content


def test_replay_needs_an_existing_file(cassette_path):
    with pytest.raises(ConfigError, match=r"cannot open .*llm\.jsonl: No such file"):
        load_cassette(cassette_path, is_replay=True)


def test_invalid_mask_is_named(cassette_path):
    with pytest.raises(ConfigError, match=r"--mask '\(a' is not a regular expression: missing \)"):
        load_cassette(cassette_path, masks=["(a"])


def test_prune_keeps_what_another_run_appended(open_run, cassette_path, tmp_path):
    target = tmp_path / "target.jsonl"
    target.write_bytes(b"%b\n%b\n" % (encode_line("unused"), encode_line("used")))
    target.chmod(0o640)
    cassette_path.symlink_to(target)
    with open_run(prune=True) as run:
        run.get_text("used")
        CassetteFile(cassette_path).append_recording(build_recording("appended"))
        run.get_text("new")
    assert read_prompts(target) == ["used", "appended", "new"]
    assert target.stat().st_mode & 0o777 == 0o640
    assert "pruned 1 unused line" in run.report


def test_incomplete_run_does_not_prune(open_run, cassette_path, provider):
    cassette_path.write_bytes(b"%b\n%b\n" % (encode_line("unused"), encode_line("used")))
    with open_run(prune=True):
        pass
    with open_run(prune=True, is_replay=True) as run:
        run.get_text("used")
        run.get_miss("new")
    provider.script(status=500)
    with open_run(prune=True) as run:
        run.get_text("used")
        run.post_chat("new")
    assert read_prompts(cassette_path) == ["unused", "used"]


def test_appends_survive_concurrent_prunes(cassette_path):
    def append_and_prune(worker):
        file = CassetteFile(cassette_path)
        for index in range(15):
            file.append_recording(build_recording(f"removed {worker}"))
            file.append_recording(build_recording(f"{worker}-{index}"))
            file.remove_lines([encode_line(f"removed {worker}")])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_and_prune, range(4)))
    expected = [f"{worker}-{index}" for worker in range(4) for index in range(15)]
    assert sorted(read_prompts(cassette_path)) == sorted(expected)


def test_failed_append_leaves_no_partial_line(cassette_path):
    content = encode_line("a" * 2_000_000) + b"\n"
    cassette_path.write_bytes(content)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            CassetteFile(cassette_path).append_recording(build_recording("b"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cassette_path.read_bytes() == content


@pytest.fixture
def run_command(tmp_path, provider, cassette_path, monkeypatch):
    """Run a shell script, in which `ask TEXT` makes a sampled call, under `payonce run`."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    body = '{"model": "gpt-4o", "messages": [{"role": "user", "content": "\'"$1"\'"}]}'
    prelude = f"ask() {{ curl -s $OPENAI_BASE_URL/chat/completions -d '{body}'; echo; }}\n"

    def run_script(script, *options):
        command = [sys.executable, "-m", "payonce", "run", "--cassette", cassette_path, *options]
        command += ["--", "sh", "-c", prelude + script]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run_script


@pytest.mark.slow
def test_command_replays_what_a_killed_run_recorded(run_command, provider, cassette_path):
    recorded = run_command("ask a1; ask b; kill -KILL $PPID", "--mask", r"\d")
    assert recorded.returncode == -signal.SIGKILL

    options = ("--replay", "--samples", "1", "--mask", r"\d", "--prune")
    missed = run_command("ask a2; ask c", *options)
    assert missed.returncode == 1
    assert "differs at messages[0].content" in missed.stderr
    interrupted = run_command(
        "trap 'exit 0' TERM; ask a2; kill $PPID; while sleep 0.1; do :; done", *options
    )
    assert interrupted.returncode == 0
    assert read_prompts(cassette_path) == ["a***", "b"]

    replayed = run_command('test -n "$OPENAI_API_KEY" && ask a2 && ask a3', *options)
    assert replayed.returncode == 0, replayed.stderr
    assert replayed.stdout.splitlines() == recorded.stdout.splitlines()[:1] * 2
    assert read_prompts(cassette_path) == ["a***"]
    assert provider.count() == 2
