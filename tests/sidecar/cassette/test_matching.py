"""Which recording a request gets, and what a miss says."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import pairwise

import pytest

from payonce.sidecar.cassette import cassette
from payonce.sidecar.cassette.responses import build_recorded_response, build_response_body
from payonce.sidecar.cassette.substitution import build_directory_substitutions
from tests.sidecar.cassette.harness import CHAT, MESSAGES, RESPONSES, read_lines
from tests.support import build_chat_body

LATER_DAY = date(2027, 11, 20)


def test_concurrent_samples_are_replayed_in_order_of_arrival(open_run, provider):
    provider.script(times=1, hang=True)
    with open_run() as run, ThreadPoolExecutor() as pool:
        first = pool.submit(run.get_text, temperature=1)
        provider.wait_for(1)
        others = [run.get_text(temperature=1) for _ in range(4)]
        provider.release()
        recorded = [first.result(), *others]
    assert len(set(recorded)) == 5
    with open_run(is_replay=True) as run:
        assert [run.get_text(temperature=1) for _ in range(5)] == recorded
        assert "--samples 1" in run.get_miss(temperature=1)
    with open_run(is_replay=True) as run, ThreadPoolExecutor(5) as pool:
        assert sorted(pool.map(lambda _: run.get_text(temperature=1), range(5))) == sorted(recorded)


@pytest.mark.parametrize(("samples", "temperature", "count"), [(None, 0, 1), (1, 1, 1), (2, 0, 2)])
def test_concurrent_requests_share_limited_samples(open_run, provider, samples, temperature, count):
    provider.script(delay=0.05)
    with open_run(samples=samples) as run, ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(lambda _: run.get_text(temperature=temperature), range(6)))
    assert provider.count() == count
    assert [texts.count(text) for text in set(texts)] == [6 // count] * count


def test_retry_takes_the_failed_sample(open_run, provider):
    provider.script(times=1, status=429)
    with open_run() as run:
        run.post_chat(temperature=1)
        recorded = [run.get_text(temperature=1) for _ in range(2)]
    with open_run() as run:
        recorded_again = [run.get_text(temperature=1) for _ in range(3)]
    with open_run(is_replay=True) as run:
        assert [run.get_text(temperature=1) for _ in range(3)] == recorded_again
    assert recorded_again[:2] == recorded


def test_directories_and_date_are_excluded_from_matching(open_run, provider):
    def build_prompt(run):
        day = f"{run.today} ({run.today:%A, %B %-d, %Y})"
        return f"In {run.directory}/src, with {run.home}/.config, on {day}."

    with open_run() as run:
        provider.script(text=f"See {run.directory}/a.py, of {run.today}.", events=40)
        run.get_text(build_prompt(run))
        run.post_chat(build_prompt(run), stream=True)
        run.get_text(f"{build_prompt(run)} You said 2027-03-04.")
    with open_run(is_replay=True, today=LATER_DAY) as run:
        expected = f"See {run.directory}/a.py, of 2027-03-04."
        assert run.get_text(build_prompt(run)) == expected
        lines = run.post_chat(build_prompt(run), stream=True).text.split("\n\n")[:-2]
        deltas = [json.loads(line[5:])["choices"][0]["delta"] for line in lines]
        assert "".join(delta.get("content") or "" for delta in deltas) == expected
        assert run.get_text(f"{build_prompt(run)} You said 2027-03-04.") == expected
        assert run.get_miss(build_prompt(run).replace("/src", "-copy/src"))


def test_literal_dates_stay_distinct(open_run):
    prompts = ["Weekday of 2027-03-04?", f"Weekday of {LATER_DAY}?"]
    with open_run() as run:
        recorded = [run.get_text(prompt) for prompt in prompts]
    with open_run(is_replay=True, today=LATER_DAY) as run:
        assert [run.get_text(prompt) for prompt in prompts] == recorded
        assert run.get_miss("Weekday of 2027-03-05?")


def test_literal_path_matches_in_the_directory_that_it_names(open_run, tmp_path):
    prompt = f"Explain {tmp_path}/runner/checkout/main.py"
    with open_run() as run:
        text = run.get_text(prompt)
    with open_run(is_replay=True) as run:
        assert run.get_text(prompt) == text


@pytest.mark.parametrize("seed", range(20))
def test_directory_is_restored_however_tool_arguments_are_split(seed):
    rng = random.Random(seed)
    template = (
        '{"a": "DIR/x", "b": "DIR", "c": "/work/apple", "d": "cd\\nDIR", "e": "x.io/work/app"}'
    )
    text = template.replace("DIR", "/work/app")
    events = []
    for index in (0, 1):
        offsets = [0, *sorted(rng.choices(range(len(text)), k=rng.randrange(60))), len(text)]
        calls = [
            {"index": index, "function": {"arguments": text[a:b]}} for a, b in pairwise(offsets)
        ]
        calls[0]["type"] = "function"
        events += zip(sorted(rng.random() for _ in calls), calls, strict=True)
    stream = "".join(
        f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'tool_calls': [call]}}]})}\n\n"
        for _, call in sorted(events)
    )
    substitutions = build_directory_substitutions("/work/app", "/home/a")
    response = build_recorded_response(200, "", stream.encode(), substitutions)
    body = build_response_body(response, build_directory_substitutions("/ci", "/home/b"))
    arguments = ["", ""]
    for event in body.split(b"\n\n")[:-1]:
        (call,) = json.loads(event[5:])["choices"][0]["delta"]["tool_calls"]
        arguments[call["index"]] += call["function"]["arguments"]
    assert arguments == [template.replace("DIR", "/ci")] * 2


def test_mask_applies_to_new_and_earlier_recordings(open_run, cassette_path):
    with open_run() as run:
        earlier = run.get_text("Earlier, run 111")
    with open_run(masks=[r"\d*"]) as run:
        later = run.get_text("Later, run 222")
    assert (
        read_lines(cassette_path)[1]["request"]["body"]["messages"][0]["content"]
        == "Later, run ***"
    )
    with open_run(is_replay=True, masks=[r"\d*"]) as run:
        assert [run.get_text("Earlier, run 3"), run.get_text("Later, run 4")] == [earlier, later]
        assert "differs at model" in run.get_miss("Later, run 4", model="gpt-5o-mini")


def test_only_documented_headers_are_matched(open_run):
    def post_message(run, beta, **headers):
        body = build_chat_body(model="claude-haiku-4-5", max_tokens=9)
        return run.client.post(MESSAGES, json=body, headers={"anthropic-beta": beta, **headers})

    with open_run() as run:
        post_message(run, "a,b", custom="1")
    with open_run(is_replay=True) as run:
        assert post_message(run, "b, a", custom="2").status_code == 200
        miss = post_message(run, "a")
    assert (miss.status_code, miss.headers["x-should-retry"]) == (424, "false")
    assert "differs at header anthropic-beta" in miss.json()["error"]["message"]


def test_miss_names_the_first_difference_of_the_nearest_recording(open_run):
    def build_messages(index, system="Be brief."):
        question = f"Question {index} is about {'abcdefghijklmnopqrstuvwxyz'[index] * 30}"
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    with open_run() as run:
        for index in range(20):
            run.get_text(messages=build_messages(index))
    with open_run(is_replay=True) as run:
        message = run.get_miss(messages=build_messages(12, "Be terse."))
        assert 'line 13, differs at messages[0].content: recorded "Be brief.", got "Be' in message
        option_miss = run.get_miss(messages=build_messages(3), max_tokens=5)
        assert "line 4, differs at max_tokens: recorded nothing, got 5" in option_miss
        assert run.client.post(f"{CHAT}?a=1", json=build_chat_body()).status_code == 400
        assert run.client.post("/gemini/v1beta/models/a:generateContent").status_code == 424
    assert message in run.report
    assert run.sidecar.cassette.has_failed


@pytest.fixture
def use_directory(monkeypatch):
    """Return a function that sets the working directory of later runs. It need not exist."""
    return lambda path: monkeypatch.setattr(cassette, "_get_working_directory", lambda _: path)


def test_working_and_home_directories_stay_distinct(open_run):
    with open_run() as run:
        recorded = [run.get_text(f"List {path}") for path in (run.directory, run.home)]
    assert len(set(recorded)) == 2
    with open_run(is_replay=True) as run:
        assert [run.get_text(f"List {path}") for path in (run.directory, run.home)] == recorded


@pytest.mark.parametrize("is_replay_at_home", [False, True])
def test_working_directory_may_be_the_home_on_one_machine(
    open_run, use_directory, is_replay_at_home
):
    texts = []
    for is_replay in (False, True):
        directory = "/home/a" if is_replay == is_replay_at_home else "/srv/checkout"
        use_directory(directory)
        with open_run(is_replay=is_replay, variables={"HOME": "/home/a"}) as run:
            texts.append(run.get_text(f"In {directory}, read /home/a/.profile"))
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("directory", "prompt", "text", "expected"),
    [
        ("/usr/src/app", "Write a Dockerfile", "WORKDIR /usr/src/app, /root/.npm", None),
        ("/app", "Explain the route /app", "/app/page.tsx serves it", None),
        ("/app", "In DIR", "<app>/app/a</app> http://app:80", "<app>/ci/x/a</app> http://app:80"),
        ("/app", "In DIR", "${PWD}/app **/app file:///app", "${PWD}/app **/app file:///ci/x"),
        ("/", "Explain a.example/b/-/tree", "See a.example/b/-/blob", None),
    ],
)
def test_text_that_only_resembles_the_directory_is_replayed_unchanged(
    open_run, provider, use_directory, directory, prompt, text, expected
):
    provider.script(text=text)
    use_directory(directory)
    with open_run(variables={"HOME": "/root"}) as run:
        run.get_text(prompt.replace("DIR", directory))
    use_directory("/ci/x")
    with open_run(is_replay=True) as run:
        assert run.get_text(prompt.replace("DIR", "/ci/x")) == (expected or text)


def test_directory_from_a_stored_conversation_is_restored(open_run, provider):
    body = {"model": "gpt-5", "input": "Go on", "previous_response_id": "resp_1"}
    with open_run() as run:
        provider.script(text=f"See {run.directory}/a.py")
        run.client.post(RESPONSES, json=body).raise_for_status()
    with open_run(is_replay=True) as run:
        assert f"See {run.directory}/a.py" in run.client.post(RESPONSES, json=body).text


def test_spellings_of_the_current_date_stay_distinct(open_run):
    prompts = ["Weekday of 03/04/2027?", "Weekday of 04/03/2027?"]
    with open_run() as run:
        first = run.get_text(prompts[0])
    with open_run() as run:
        assert run.get_text(prompts[1]) != first


def test_recording_of_the_same_date_takes_precedence(open_run, monkeypatch):
    """The local date and the UTC date are both current."""
    days = {date(2027, 3, 4), date(2027, 3, 5)}
    texts = []
    for is_replay in (False, True):
        with open_run(is_replay=is_replay) as run:
            monkeypatch.setattr(cassette, "get_current_dates", lambda: days)
            texts.append([run.get_text(f"Weekday of {day}?") for day in sorted(days)])
    assert texts[0] == texts[1]
