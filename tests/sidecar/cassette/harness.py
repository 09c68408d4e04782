"""The client's view of one run with a cassette."""

import json
from dataclasses import dataclass
from datetime import date

import httpx

from payonce.sidecar.run.runner import RunSidecar
from tests.support import build_chat_body

KEY = "sk-key-of-the-recording"
CHAT = "/openai/v1/chat/completions"
RESPONSES = "/openai/v1/responses"
MESSAGES = "/anthropic/v1/messages"


@dataclass
class CassetteRun:
    sidecar: RunSidecar
    client: httpx.Client
    directory: str
    home: str
    today: date
    # Set when the run has ended.
    report: str = ""

    def post_chat(self, text="Hello", **fields):
        return self.client.post(CHAT, json=build_chat_body(text, **fields))

    def get_text(self, text="Hello", **fields):
        response = self.post_chat(text, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]["content"]

    def get_miss(self, text="Hello", **fields):
        response = self.post_chat(text, **fields)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "replay_miss")
        return response.json()["error"]["message"]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
