import pytest

from payonce.config.policy_file import load_policy
from payonce.utils.errors import ConfigError


@pytest.fixture
def load_rule(tmp_path):
    def load_rule(text):
        (tmp_path / "policy.yaml").write_text(f"cache: [{text}]")
        return load_policy(tmp_path / "policy.yaml").cache[0]

    return load_rule


def test_rule_accepts_alternative_spellings(load_rule):
    expected = load_rule(
        '{service: embedding, streams: true, ttl: 30d, ignore: [a.b, "header:x-run"]}'
    )
    assert expected.ttl == 30 * 86400
    template = "{Service: Embeddings, Streams: Yes, TTL: 30 days, ignore: %s}"
    assert load_rule(template % "[Header: X-Run, a.b]") == expected
    assert load_rule(template % "'a.b, header: X-RUN'") == expected


@pytest.mark.parametrize(
    "name",
    [
        *("model", "messages", "messages.content", "system", "tools", "input", "stream"),
        *("extra_body", "extra_body.model", "api_key", "metadata.token", "a..b", "a.*"),
        *("header:Authorization", "header:x-api-key", "header:cookie", "header:x-auth-token"),
        *("header:", "header:x-*", "header:x-payonce-revision", "headers:x-run"),
    ],
)
def test_the_model_the_prompt_and_credentials_cannot_be_ignored(load_rule, name):
    with pytest.raises(ConfigError, match=r"cache\.0\.ignore: .*cannot ignore"):
        load_rule(f'{{ignore: ["{name}"]}}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{tenant: '', streams: true}", "`tenant` is blank"),
        ("{team: ~, streams: true}", "`team` is blank"),
        ("{ttl: 400d}", "at most 365d"),
        ("{samples: 0}", "samples"),
        ("{samples: 257}", "256"),
        ("{samples: 5, any_temperature: false}", "remove `any_temperature: false`"),
        ("{service: images}", "'chat'"),
        ("{stream: true}", "did you mean streams"),
    ],
)
def test_invalid_rule_error_names_the_cause(load_rule, text, message):
    with pytest.raises(ConfigError, match=message):
        load_rule(text)
