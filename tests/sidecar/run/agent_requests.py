"""The request shapes of Claude Code 2.1.361 and Codex 0.183 in a tool loop, with other text."""

import json
import uuid
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from tests.sidecar.run.support import send_request


def generate_id():
    return str(uuid.uuid4())


@dataclass
class AgentSession:
    """One process on one machine. Each turn repeats the tool calls of the turns before it."""

    directory: Path
    home: Path
    day: date
    shell: str = "bash"
    timezone: str = "Etc/UTC"
    session_id: str = field(default_factory=generate_id)

    def post_claude_code_turn(self, environment, turn):
        context = (
            f"Directory: {self.directory}\n - Is a git repository: false\n"
            f" - Shell: {self.shell}\n - OS Version: {self.home.name}\nThe date is {self.day}."
        )
        messages = [{"role": "user", "content": "Fix it."}, {"role": "system", "content": context}]
        for index in range(turn):
            call_ids = [f"toolu_{index}_{number}" for number in range(2)]
            calls = [{"type": "tool_use", "id": id, "name": "Bash", "input": {}} for id in call_ids]
            results = [
                {"tool_use_id": id, "type": "tool_result", "content": f"{self.directory}/a.py"}
                # Results arrive in order of completion.
                for id in sorted(call_ids, reverse=self.shell != "bash")
            ]
            messages += [{"role": "assistant", "content": calls}]
            messages += [{"role": "user", "content": results}]
        if turn:
            messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        slug = "".join(each if each.isalnum() else "-" for each in str(self.directory))
        user = {"device_id": self.home.name, "account_uuid": "", "session_id": self.session_id}
        body = {
            "model": "claude-opus-5-6",
            "messages": messages,
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.361.da3;"},
                {"type": "text", "text": f"Notes are in `{self.home}/.claude/projects/{slug}/`."},
            ],
            "tools": [{"name": "Bash", "input_schema": {"type": "object"}}],
            "metadata": {"user_id": json.dumps(user)},
            "max_tokens": 128_000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "stream": True,
        }
        headers = {
            "anthropic-version": "2023-06-01",
            "anthropic-beta": "claude-code-20250219,effort-2025-11-24",
            "x-claude-code-session-id": self.session_id,
        }
        if token := environment.get("CLAUDE_CODE_OAUTH_TOKEN"):
            headers["authorization"] = f"Bearer {token}"
        else:
            headers["x-api-key"] = environment["ANTHROPIC_API_KEY"]
        url = f"{environment['ANTHROPIC_BASE_URL']}/v1/messages?beta=true"
        return send_request("POST", url, json=body, headers=headers)

    def post_codex_turn(self, environment, turn):
        context = (
            f"<cwd>{self.directory}</cwd>\n<shell>{self.shell}</shell>\n"
            f"<current_date>{self.day}</current_date>\n<timezone>{self.timezone}</timezone>"
        )
        items = [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
            for text in (f"Skills are in `{self.home}/.codex/skills`.", context, "Fix it.")
        ]
        for index in range(turn):
            result = {
                "chunk_id": generate_id()[:6],
                "wall_time_seconds": len(self.shell) / 1e6,
                "output": f"{self.directory}\n",
            }
            texts = (f"Wall time 0.{len(self.shell)} seconds", json.dumps(result, separators=",:"))
            output = [{"type": "input_text", "text": text} for text in texts]
            call = {"call_id": f"call_{index}"}
            items.append({"type": "custom_tool_call", **call, "name": "exec", "input": "pwd"})
            items.append({"type": "custom_tool_call_output", **call, "output": output})
        for item in items:
            item["id"] = generate_id()
            item["internal_chat_message_metadata_passthrough"] = {"turn_id": generate_id()}
        body = {
            "model": "gpt-6.3-astra",
            "stream": True,
            "input": items,
            "store": False,
            "prompt_cache_key": self.session_id,
            "client_metadata": {"x-codex-installation-id": self.home.name},
        }
        headers = {
            "authorization": f"Bearer {environment['OPENAI_API_KEY']}",
            "originator": "codex_exec",
            "session-id": self.session_id,
            "thread-id": self.session_id,
        }
        url = f"{environment['OPENAI_BASE_URL']}/responses"
        return send_request("POST", url, json=body, headers=headers)
