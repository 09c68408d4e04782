"""Checks that the manual lists exactly the names in the code, and that every link resolves."""

import ast
import dataclasses
import re
import subprocess
import sys
import typing

import click
import pytest
import yaml

from payonce import Settings
from payonce.cli import main
from payonce.config.budget_rule import BudgetRule
from payonce.config.cache_rule import CacheRule
from payonce.config.policy import Policy, PromptCachePolicy
from payonce.config.policy_file import load_policy
from payonce.config.settings import PREFIX
from payonce.formats import API_FORMATS
from payonce.ledger.records import LedgerRecord
from payonce.telemetry import prometheus
from payonce.telemetry.counters import MetricCounters
from payonce.testing.scripts import MockBehaviour
from tests.support import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
VARIABLES = {PREFIX + name.upper(): name for name in Settings.model_fields}
COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}
FENCED = re.compile(r"^```.*?^```", re.M | re.S)


def read_prose(path):
    return FENCED.sub("", path.read_text())


def read_code_blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.M | re.S)


def get_option_names(command):
    names = {name for parameter in command.params for name in parameter.opts}
    if isinstance(command, click.Group):
        names = names.union(*map(get_option_names, command.commands.values()))
    return {name for name in names if name.startswith("--")}


def read_section(page, heading):
    """From a heading to the next one of any level."""
    parts = re.split(r"^#+ (.*)\n", read_prose(ROOT / "docs" / page), flags=re.M)
    return parts[parts.index(heading) + 1]


def parse_table_rows(text):
    """The cells of each table row that starts with a name in code style."""
    lines = (line for line in text.splitlines() if line.startswith("| `"))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def find_code_spans(cell):
    return re.findall(r"`([^`]+)`", cell)


def get_listed_names(text):
    return {name for row in parse_table_rows(text) for name in find_code_spans(row[0])}


def get_documented_defaults():
    table = parse_table_rows(read_prose(ROOT / "docs" / "settings.md"))
    return {find_code_spans(row[0])[0]: row[1] for row in table if row[0].startswith(f"`{PREFIX}")}


def iter_source_nodes():
    for path in (ROOT / "plugin" / "payonce").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def get_string_literals(nodes):
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def get_possible_values(node):
    """The expressions that `node` may evaluate to, without the conditions that choose."""
    match node:
        case ast.IfExp(body=body, orelse=other):
            return get_possible_values(body) + get_possible_values(other)
        case ast.BoolOp(values=values):
            return [result for value in values for result in get_possible_values(value)]
    return [node]


def find_bypass_reasons():
    """Collect the literals that `get_bypass_reason` returns or that are assigned as a reason."""
    values = []
    for node in iter_source_nodes():
        match node:
            case ast.FunctionDef(name="get_bypass_reason"):
                values += [n.value for n in ast.walk(node) if isinstance(n, ast.Return)]
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=assigned)):
                values += [
                    v for t, v in zip(targets, assigned, strict=False) if is_reason_variable(t)
                ]
            case ast.Call(func=ast.Attribute(attr="bypass" | "set_bypass"), args=[reason]):
                values.append(reason)
            case ast.Assign(targets=[target]) if is_reason_variable(target):
                values.append(node.value)
    return get_string_literals(result for value in values for result in get_possible_values(value))


def is_reason_variable(target):
    name = ast.unparse(target)
    return name in ("bypass_reason", "sampling_reason") or name.endswith(".reason")


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_setting_is_listed():
    assert get_documented_defaults().keys() == VARIABLES.keys()


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_listed_default_is_the_real_one(variable, monkeypatch):
    documented = get_documented_defaults()[variable]
    default = getattr(Settings(), VARIABLES[variable])
    if documented == "none":
        assert default in (None, (), {})
    else:
        monkeypatch.setenv(variable, *find_code_spans(documented))
        assert getattr(Settings(), VARIABLES[variable]) == default


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_real_settings(page):
    assert set(re.findall(rf"{PREFIX}[A-Z_]+", page.read_text())) <= VARIABLES.keys()


def test_every_key_of_the_policy_file_is_listed():
    text = read_section("settings.md", "The policy file")
    keys = {
        part for name in get_listed_names(text) for part in name.split(".") if not part.isupper()
    }
    actual = set(Policy.model_fields)
    for name in ("revisions", "fallback"):
        actual.update(Policy.model_fields[name].annotation.model_fields)
    _, tenant = typing.get_args(Policy.model_fields["tenants"].annotation)
    assert keys == actual | set(tenant.model_fields)


@pytest.mark.parametrize(
    ("rule", "page", "heading"),
    [
        (BudgetRule, "budgets.md", "Setting budgets"),
        (CacheRule, "caching.md", "Cache rules"),
        (PromptCachePolicy, "prompt-caches.md", "Policies"),
    ],
)
def test_every_key_of_a_rule_is_listed(rule, page, heading):
    assert get_listed_names(read_section(page, heading)) == rule.model_fields.keys()


def test_every_policy_that_the_manual_shows_can_be_loaded(tmp_path):
    examples = [block for page in PAGES for block in read_code_blocks(page, "yaml")]
    policies = [block for block in examples if "litellm_settings" not in yaml.safe_load(block)]
    assert policies
    for policy in policies:
        (tmp_path / "policy.yaml").write_text(policy)
        assert load_policy(tmp_path / "policy.yaml") != Policy(), policy


def test_the_manual_names_only_real_commands_and_options():
    examples = [block for page in PAGES for block in read_code_blocks(page, "sh")]
    examples += [name for page in PAGES for name in find_code_spans(read_prose(page))]
    uses = re.findall(r"(?:^|/|-- )payonce ([a-z]+)([^#|\n]*)", "\n".join(examples), re.M)
    # These start a log line and a span's name.
    uses = [(name, arguments) for name, arguments in uses if name not in ("fault", "chat")]
    assert {name for name, _ in uses} == set(COMMANDS)
    for name, arguments in uses:
        assert set(re.findall(r"--[\w-]+", arguments)) <= get_option_names(COMMANDS[name]), (
            arguments
        )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_of_a_command_is_documented(name):
    texts = [page.read_text() for page in (ROOT / "README.md", *MANUAL)]
    command_docs = "\n".join(text for text in texts if f"payonce {name}" in text)
    assert get_option_names(COMMANDS[name]) <= set(re.findall(r"--[\w-]+", command_docs))


def test_every_mock_provider_behaviour_is_listed():
    text = read_section("testing.md", "The provider").partition("| Behaviour |")[2]
    documented = {name.partition("=")[0] for name in get_listed_names(text)}
    assert documented == {field.name for field in dataclasses.fields(MockBehaviour)}


@pytest.mark.parametrize(
    "record", LedgerRecord.__subclasses__(), ids=lambda record: record.__name__
)
def test_every_ledger_field_is_listed(record):
    config = record.__struct_config__
    text = read_section("ledger.md", "Every record") + read_section("ledger.md", config.tag)
    assert get_listed_names(text) == {config.tag_field, *record.__struct_fields__}


def test_every_metric_is_listed_with_its_labels(tmp_path):
    counters = MetricCounters(tmp_path)
    counters.gauges = dict.fromkeys(prometheus._GAUGES, 0)
    exposed = {
        metric.name + ("_total" if metric.type == "counter" else ""): list(
            getattr(metric, "_labelnames", ())
        )
        for metric in prometheus.PayOnceCollector(lambda: counters).collect()
    }
    table = parse_table_rows(read_section("admin.md", "Metrics"))
    assert {find_code_spans(row[0])[0]: find_code_spans(row[1]) for row in table} == exposed


def test_every_bypass_reason_is_listed():
    documented, found = (
        get_listed_names(read_section("caching.md", "Bypass reasons")),
        find_bypass_reasons(),
    )
    # One reason for each AST pattern, so that a pattern that stops matching fails the test.
    assert {"disabled", "background", "temperature", "baseline", "not_vouched"} <= found
    assert found <= documented <= get_string_literals(iter_source_nodes())


def test_every_format_is_listed():
    cached = get_listed_names(read_section("middleware.md", "Routes"))
    table = parse_table_rows(read_section("pricing.md", "Other paid routes"))
    others = {name for row in table for name in find_code_spans(row[1])}
    assert cached | others == API_FORMATS.keys()
    assert not cached & others


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for link in re.findall(r'(?:\]\(|src=")(?!\w+://)([^)"]+)', read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link


def test_the_readme_links_every_page():
    linked = re.findall(r"\]\((docs/[\w/-]+\.md)\)", read_prose(ROOT / "README.md"))
    assert {ROOT / link for link in linked} == set(MANUAL)


def test_the_readme_has_the_test_command_that_ci_runs():
    _, command = (ROOT / ".ci" / "run").read_text().split("# The README's test command.\n")
    assert command in read_code_blocks(ROOT / "README.md", "sh")


@pytest.mark.slow
def test_the_code_on_the_testing_page_runs(tmp_path):
    namespace = {}
    exec("\n".join(read_code_blocks(ROOT / "docs" / "testing.md", "python")), namespace)
    namespace["test_response_is_reused_within_its_tenant_until_it_expires"](tmp_path)


@pytest.mark.slow
def test_the_readme_shows_what_the_demo_prints():
    output = subprocess.check_output([sys.executable, "-m", "payonce", "demo"], text=True)
    printed = [line.split() for line in output.splitlines()]
    (documented_output,) = read_code_blocks(ROOT / "README.md", "text")
    assert [line for line in documented_output.splitlines() if line.split() not in printed] == []
