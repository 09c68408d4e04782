"""Fails when a setting, a policy key, a command or one of its options has no test that uses it."""

import ast
import re
import typing
from functools import cache

import click
import pytest
from pydantic import BaseModel

from payonce import Settings
from payonce.cli import main
from payonce.config.policy import Policy
from tests.support import ROOT

# These parse or list names without running the feature.
EXCLUDED_FILES = {"test_docs.py", "test_settings.py", "test_policy.py", "test_feature_coverage.py"}


@cache
def collect_tokens_by_file():
    """Map each test module to its keyword argument names and the words in its string literals."""
    tokens_by_file = {}
    for path in (ROOT / "tests").rglob("*.py"):
        if path.name in EXCLUDED_FILES or "benchmarks" in path.parts:
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        tokens = {node.arg for node in nodes if isinstance(node, ast.keyword)}
        for node in set(nodes) - docstrings:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                tokens.update(re.findall(r"[\w-]+", node.value))
        tokens_by_file[path.relative_to(ROOT)] = tokens
    return tokens_by_file


def find_files_using(token):
    return [path for path, tokens in collect_tokens_by_file().items() if token in tokens]


def list_policy_keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from list_policy_keys(field.annotation)
    for argument in typing.get_args(annotation):
        yield from list_policy_keys(argument)


def list_command_tokens(command):
    for parameter in command.params:
        yield from (option for option in parameter.opts if option.startswith("--"))
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield name
            yield from list_command_tokens(subcommand)


@pytest.mark.parametrize("name", Settings.model_fields)
def test_setting_is_used_by_a_test(name):
    assert find_files_using(name) or find_files_using(f"PAYONCE_{name.upper()}")


@pytest.mark.parametrize("key", sorted(set(list_policy_keys(Policy))))
def test_policy_key_is_used_by_a_test(key):
    assert find_files_using(key)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_command_and_options_are_used_by_its_tests(name):
    used_tokens = set()
    for path, tokens in collect_tokens_by_file().items():
        if name in tokens or name in str(path):
            used_tokens |= tokens
    assert used_tokens
    assert set(list_command_tokens(main.get_command(None, name))) - used_tokens == set()


def test_an_unused_name_is_reported():
    assert not find_files_using("PAYONCE_UNUSED_SETTING")
