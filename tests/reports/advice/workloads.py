"""Three seeded workloads. `WorkloadStep.question` identifies repeats regardless of labels."""

import json
import random

from msgspec import Struct

from tests.asgi.harness import CHAT
from tests.support import build_chat_body

HOUR = 3600
# With `prompt_cache` set, even above every prompt's length, the mock provider counts input tokens.
BILLED_BY_SIZE = {"prompt_cache": 10**9}
VOCABULARY = ["index", "budget", "tenant", "answer", "stream", "vector", "model", "prompt", "cache"]


class WorkloadStep(Struct):
    # Seconds since the step before.
    delay: float
    tenant: str
    # Equal for equivalent requests. None for embeddings, which are compared by input.
    question: object
    body: dict
    path: str = CHAT
    headers: dict = {}
    behaviour: dict = {}


def generate_text(rng, word_count):
    return " ".join(rng.choice(VOCABULARY) for _ in range(word_count))


def generate_nonce(rng):
    return f"{rng.getrandbits(48):012x}"


def generate_eval_traffic(seed):
    """A nightly suite with a one-token judge, beside a product whose requests never repeat."""
    rng = random.Random(seed)
    cases = [generate_text(rng, rng.randint(20, 300)) for _ in range(20)]
    for _ in range(4):
        run = generate_nonce(rng)
        cases[rng.randrange(len(cases))] = generate_text(rng, 50)
        yield WorkloadStep(20 * HOUR, "shop", run, build_chat_body(run, temperature=1))
        for case in cases:
            labels = {"run_id": run, "suite": "nightly"}
            body = build_chat_body(case, model="gpt-4o", temperature=0.7, metadata=labels)
            yield WorkloadStep(5, "evals", case, body, behaviour={"output_tokens": len(case)})
            grader_body = build_chat_body(f"Is this right? {case}", max_tokens=1, metadata=labels)
            cut_off = {"finish": "length", "output_tokens": 1}
            yield WorkloadStep(1, "evals", ("judge", case), grader_body, behaviour=cut_off)


def generate_agent_traffic(seed):
    """CI runs an agent on the same tasks: streams, tool calls, sessions and a billing nonce."""
    rng = random.Random(seed)
    tasks = [(generate_text(rng, 40), rng.randint(2, 5)) for _ in range(8)]
    tools = [{"name": "lookup", "input_schema": {"type": "object"}}]
    for _ in range(40):
        task, turns = rng.choice(tasks)
        session = generate_nonce(rng)
        messages = [{"role": "user", "content": task}]
        for step_index in range(turns):
            billing = f"x-anthropic-billing-header: cc_version=2.1; cch={generate_nonce(rng)[:5]};"
            body = {
                "model": "claude-sonnet-4-5",
                "max_tokens": 1000,
                "stream": True,
                "system": [{"type": "text", "text": billing}, {"type": "text", "text": "Fix it."}],
                "tools": tools,
                "messages": messages,
                "metadata": {"user_id": json.dumps({"device_id": "ci", "session_id": session})},
            }
            finish = {
                "finish": "tool_call" if step_index < turns - 1 else "stop",
                "output_tokens": 200,
            }
            delay = rng.uniform(0, HOUR) if step_index == 0 else 3
            headers = {"x-session": session}
            yield WorkloadStep(
                delay, "ci", (task, step_index), body, "/v1/messages", headers, finish
            )
            assistant_message = {"role": "assistant", "content": f"Step {step_index}"}
            messages = [
                *messages,
                assistant_message,
                {"role": "user", "content": f"Result {step_index} " * 50},
            ]


def generate_rag_traffic(seed):
    """Two customers index their documents again every day, and ask popular questions."""
    rng = random.Random(seed)
    corpora = {
        tenant: [generate_text(rng, rng.randint(40, 160)) for _ in range(size)]
        for tenant, size in (("acme", 400), ("globex", 60))
    }
    questions = [generate_text(rng, 12) for _ in range(15)]
    weights = [1 / rank for rank in range(1, 16)]
    for _ in range(3):
        for tenant, chunks in corpora.items():
            for index in rng.sample(range(len(chunks)), len(chunks) // 30):
                chunks[index] = generate_text(rng, 100)
            chunks.insert(0, generate_text(rng, 100))
            for start in range(0, len(chunks), 200):
                batch = {"model": "text-embedding-3-large", "input": chunks[start : start + 200]}
                body = {**batch, "dimensions": 8}
                yield WorkloadStep(
                    10, tenant, None, body, "/v1/embeddings", behaviour=BILLED_BY_SIZE
                )
        for question in rng.choices(questions, weights, k=30):
            tenant = rng.choice(list(corpora))
            body = build_chat_body(
                f"{question} {question * 20}",
                temperature=None,
                metadata={"trace_id": generate_nonce(rng)},
            )
            yield WorkloadStep(
                rng.uniform(0, 1.5 * HOUR), tenant, question, body, behaviour=BILLED_BY_SIZE
            )


def count_repeats(steps):
    """Return the counts of repeated requests and of repeated embedding inputs."""
    previous = set()
    requests = 0
    inputs = 0
    for step in steps:
        if step.question is not None:
            requests += (step.tenant, step.question) in previous
            previous.add((step.tenant, step.question))
        for text in step.body.get("input", ()):
            inputs += (step.tenant, text) in previous
            previous.add((step.tenant, text))
    return requests, inputs
