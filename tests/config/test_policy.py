from decimal import Decimal

import pytest

from payonce import ConfigError
from payonce.config.policy import Policy
from payonce.config.policy_file import load_policy

SAMPLE = """\
prices:
  house-model: &house
    input_cost_per_token: 1e-7
    output_cost_per_token: 0.0000003
  house-large: {<<: *house, output_cost_per_token: 6e-7}
tenants:
  007: {budget: $1.10}
  no: {budget: 0}
revisions: {cache: 1.10}
prompt_cache:
  - {model: claude-*, endpoint_family: anthropic_messages, mode: explicit, ttl: 1h}
  - {model: "*", mode: implicit, ttl: 24h}
"""


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
        return load_policy(tmp_path / "policy.yaml")

    return load_text


def test_scalars_are_not_converted_by_yaml(load_text):
    policy = load_text(SAMPLE)
    assert list(policy.prices["house-large"].values()) == [Decimal("1e-7"), Decimal("6e-7")]
    budgets = {name: tenant.budget for name, tenant in policy.tenants.items()}
    assert budgets == {"007": Decimal("1.10"), "no": 0}
    assert policy.revisions.cache == "1.10"


def test_the_first_matching_prompt_cache_policy_applies(load_text):
    find = load_text(SAMPLE).find_prompt_cache_policy
    assert find("anthropic_messages", "alias", "Claude-Haiku").mode == "explicit"
    assert find("openai_chat", "claude-haiku").ttl == 86400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(load_text, encoding):
    assert load_text(SAMPLE.replace("\n", "\r\n"), encoding) == load_text(SAMPLE)


@pytest.mark.parametrize("text", ["{}", "# nothing yet\n", "---\n", "prices:\ntenants: ~\n"])
def test_an_empty_file_or_section_sets_nothing(load_text, text):
    assert load_text(text) == Policy()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tenant: {}", "did you mean tenants"),
        ("tenants: {acme: {budget: -1}}", "tenants.acme.budget"),
        ("tenants: {acme: {budget: }}", "tenants.acme.budget"),
        ("tenants: {acme: {budget: '1,500'}}", "a comma can mean"),
        ("tenants:\n  a: {budget: 1}\n  a: {budget: 9}", "'a' appears twice"),
        ("prices: {m: {input_cost_per_token: 2.50}}", "write 2.50e-6"),
        ("prices: {m: {input_cost_per_tokens: 1e-6}}", "did you mean input_cost_per_token"),
        ("prices: {m: {input_cost_per_token: 0}, M: {input_cost_per_token: 1e-6}}", "letter case"),
        ("prompt_cache: [{mode: explicit, ttl: 2h}]", "5m or 1h"),
        ("prompt_cache: [{mode: explicit, endpoint_family: chat}]", "openai_chat"),
        ("prices: [", "line 1"),
        ("- a list", "top level"),
    ],
)
def test_an_error_names_its_location(load_text, text, message):
    with pytest.raises(ConfigError, match=r"^PAYONCE_POLICY_FILE .*policy\.yaml: ") as error:
        load_text(text)
    assert message in str(error.value)


def test_a_missing_file_stops_start_up(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_policy(tmp_path / "absent.yaml")
