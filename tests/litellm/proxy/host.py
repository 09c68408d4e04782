"""Loaded in the proxy: custom authentication, a guardrail, a spend log and test routes."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import litellm
from fastapi import HTTPException
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy import proxy_server
from litellm.proxy._types import LiteLLM_TagTable, UserAPIKeyAuth
from litellm.proxy.auth import auth_checks
from litellm.proxy.proxy_server import app

from payonce.litellm.patches import PATCHES
from tests.litellm.injected_faults import inject_fault

WORK_DIRECTORY = Path(os.environ["PAYONCE_DIR"]).parent
LOGGED_FIELDS = ("cache_hit", "response_cost", "saved_cache_cost")


async def authenticate(request, api_key):
    """Substrings of `api_key` set its limits and team. A file named `api_key` revokes it."""
    if identity := request.headers.get("x-test-identity"):
        return UserAPIKeyAuth(**json.loads(identity))
    if api_key.startswith("e30."):
        # LiteLLM's own JWT authentication needs a license. It reports the claims in this field.
        claims = json.loads(bytes.fromhex(api_key.split(".")[1]))
        return UserAPIKeyAuth(api_key=api_key if claims["is_key"] else None, jwt_claims=claims)
    if not api_key.startswith("sk-") or (WORK_DIRECTORY / api_key).exists():
        raise HTTPException(401, "unknown key")
    auth_fields = {}
    if "limited" in api_key:
        auth_fields["rpm_limit"] = 2
    if "team" in api_key:
        auth_fields["team_id"] = "team-" + api_key.split("-")[2]
    with (WORK_DIRECTORY / "authenticated").open("a") as log:
        log.write(api_key + "\n")
    return UserAPIKeyAuth(api_key=api_key, **auth_fields)


async def get_tag_records(tag_names, **_):
    """Replaces LiteLLM's database: the tag `budget:0.05:x` has a `max_budget` of 0.05."""
    return {
        name: LiteLLM_TagTable(
            tag_name=name, litellm_budget_table={"max_budget": float(name.split(":")[1])}
        )
        for name in tag_names
        if name.startswith("budget:")
    }


auth_checks.get_tag_objects_batch = get_tag_records


class SignatureGuardrail(CustomGuardrail):
    async def async_post_call_success_hook(self, data, user_api_key_dict, response):
        response.choices[0].message.content += " Checked."
        return response


class BlocklistGuardrail(CustomGuardrail):
    """Blocks a request at its stage if the file `blocked-USER` exists."""

    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        self._check_user(data)

    async def async_moderation_hook(self, data, user_api_key_dict, call_type):
        self._check_user(data)

    async def async_post_call_success_hook(self, data, user_api_key_dict, response):
        self._check_user(data)

    def _check_user(self, data):
        if (WORK_DIRECTORY / f"blocked-{data['user']}").exists():
            raise HTTPException(400, f"blocked by {self.guardrail_name}")


class SpendFileLogger(CustomLogger):
    async def async_filter_deployments(self, model, healthy_deployments, *args, **kwargs):
        """The Router has no deployment for `model` while the file `unavailable-MODEL` exists."""
        return [] if (WORK_DIRECTORY / f"unavailable-{model}").exists() else healthy_deployments

    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        payload = kwargs.get("standard_logging_object") or {}
        fields = {name: payload.get(name) for name in LOGGED_FIELDS}
        with (WORK_DIRECTORY / "spend").open("a") as log:
            log.write(json.dumps([kwargs.get("user"), fields]) + "\n")


spend = SpendFileLogger()


@app.post("/test/key/revoke")
async def revoke(key: str):
    (WORK_DIRECTORY / key).touch()


@app.put("/test/model-access")
async def set_model_access_checked(is_checked: bool):
    """LiteLLM checks the `models` of a custom authentication only with both settings."""
    proxy_server.general_settings["custom_auth_run_common_checks"] = is_checked
    litellm.enable_post_custom_auth_checks = is_checked


@app.put("/test/fault")
async def start_fault(target: str):
    app.state.fault = ExitStack()
    app.state.fault_calls = app.state.fault.enter_context(inject_fault(target))


@app.delete("/test/fault")
async def stop_fault():
    app.state.fault.close()
    return len(app.state.fault_calls)


@app.post("/test/patch")
async def set_patch_enabled(name: str, is_enabled: bool):
    (patch,) = [patch for patch in PATCHES if patch.name == name]
    if is_enabled:
        patch.enable()
    else:
        patch.disable()
