"""Replaces the text that is secret or differs between runs with placeholders."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec

from payonce.utils.errors import ConfigError
from payonce.utils.lru import memoize

MASKED = "***"
DIRECTORY = "{{payonce:directory}}"
HOME = "{{payonce:home}}"
DIRECTORY_SLUG = "{{payonce:directory_slug}}"
SESSION = "{{payonce:session}}"

# A shorter value may occur in a prompt by coincidence, so it is masked only as a whole word.
_MIN_SUBSTRING_LENGTH = 12
# A value such as `test` or `8080` is masked only where its context identifies it as a secret.
_LOW_ENTROPY_VALUE = re.compile(r".{0,5}|[A-Z]?[a-z_.-]*|[A-Z_-]+|[\d.]+", re.DOTALL)
# Between a variable's name and its value in a shell, YAML, Python, JSON and nested JSON.
_ASSIGNMENT_SEPARATORS = [
    name_quote + operator + value_quote
    for name_quote in ("", '"', "'", '\\"')
    for operator in ("=", " = ", ":", ": ")
    for value_quote in ("", '"', "'", '\\"')
]
_SECRET_VARIABLE = re.compile(
    r"((API|ACCESS|SECRET|PRIVATE|MASTER|ADMIN)_?KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE
)
# A name such as OPENAI_KEY or API_KEY_2 may be that of a secret, if its value looks random.
_POSSIBLE_SECRET_VARIABLE = re.compile(
    r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(PASS|PAT|AUTH)(_|$)", re.IGNORECASE
)
_RANDOM_VALUE = re.compile(r"(?!/).*?(?=[a-z]{0,11}\d)[a-z\d]{12}", re.IGNORECASE | re.DOTALL)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
# A flag or a limit with a secret's suffix, such as `ALLOW_EMPTY_PASSWORD=yes` or `MAX_TOKEN=4096`.
_SETTING_ASSIGNMENT = re.compile(
    r"\w+=(true|false|yes|no|on|off|none|null|0|1)|(\w+_)?(MAX|MIN|NUM)(_\w*)?TOKEN=\d{1,7}",
    re.IGNORECASE,
)
_NO_MATCH = re.compile("(?!)")
_WORD_START = r"(?<![a-zA-Z\d])|(?<=\\[nrt])"
_WORD_END = r"(?![a-zA-Z\d])"
# The start of a path may follow an escape such as `\n`, in JSON that is nested in a string.
# It is not that of a host, as in `http://app`, of `${PWD}/app` or of the tag `</app>`.
_PATH_START = r"(?:(?<![\w.~}*<-])(?<!:/)|(?<=\\[nrt]))"
_PATH_END = r"(?![\w-]|\.\w)"
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%-m/%-d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%B %d, %Y"),
    *("%B %-d, %Y", "%b %d, %Y", "%b %-d, %Y", "%b %d %Y", "%d %B %Y", "%-d %B %Y", "%d %b %Y"),
    "%-d %b %Y",
)


class Substitution(NamedTuple):
    # Every match of `pattern` contains this text, which is faster to search for.
    literal: str
    pattern: re.Pattern[str]
    placeholder: str
    is_secret: bool = False

    def applies_to(self, field: str) -> bool:
        """A provider verifies the signature of `thinking`, so only a secret in it is replaced."""
        return self.is_secret or field != "thinking"

    def exclude_matches(self, excluded: re.Pattern[str]) -> "Substitution":
        return self._replace(pattern=re.compile(f"(?!{excluded.pattern}){self.pattern.pattern}"))

    def replace_text(self, text: str) -> str:
        return self.pattern.sub(lambda match: match[0] and self.placeholder, text)

    def replace_fragments(self, fragments: list[str]) -> list[str]:
        """Replace matches in the concatenation. Each placeholder stays in one fragment."""
        text = "".join(fragments)
        if self.literal not in text:
            return fragments
        ends = list(accumulate(map(len, fragments)))
        spans = [match.span() for match in self.pattern.finditer(text)]
        starts = [start for start, _ in spans]
        shifts = [0, *accumulate(len(self.placeholder) - (end - start) for start, end in spans)]
        offsets = [0]
        for end in ends:
            count = bisect_right(starts, end - 1)
            offsets.append(max(end, spans[count - 1][1] if count else 0) + shifts[count])
        text = self.replace_text(text)
        return [text[start:end] for start, end in pairwise(offsets)]


def substitute_text(text: str, substitutions: Sequence[Substitution], field: str = "") -> str:
    for substitution in substitutions:
        if substitution.literal in text and substitution.applies_to(field):
            text = substitution.replace_text(text)
    return text


def substitute_document(document: Any, substitutions: Sequence[Substitution]) -> Any:
    """Like `substitute_json`, but return `document` itself if no substitution can match."""
    # One search of the encoding is much faster than a traversal that finds nothing.
    encoded = msgspec.json.encode(document)
    if any(encode_literal(each.literal) in encoded for each in substitutions):
        return substitute_json(document, substitutions)
    return document


@memoize(256)
def encode_literal(literal: str) -> bytes:
    """Return `literal` as it appears inside a JSON string."""
    return json.dumps(literal, ensure_ascii=False)[1:-1].encode(errors="replace")


def substitute_json(node: Any, substitutions: Sequence[Substitution], field: str = "") -> Any:
    """Return a copy of `node` with `substitutions` applied to each string value."""
    if isinstance(node, str):
        return substitute_text(node, substitutions, field)
    if isinstance(node, dict):
        return {name: substitute_json(value, substitutions, name) for name, value in node.items()}
    if isinstance(node, list):
        return [substitute_json(item, substitutions, field) for item in node]
    return node


def compile_masks(patterns: Iterable[str]) -> list[Substitution]:
    masks = []
    for pattern in patterns:
        try:
            masks.append(Substitution("", re.compile(pattern), MASKED, is_secret=True))
        except (re.error, OverflowError, RecursionError) as error:
            raise ConfigError(f"--mask {pattern!r} is not a regular expression: {error}") from None
    return masks


def build_literal_substitution(literal: str, placeholder: str) -> Substitution:
    return Substitution(literal, re.compile(re.escape(literal)), placeholder, placeholder == MASKED)


def build_secret_substitutions(
    secrets: Iterable[str], short_secrets: Iterable[str] = ()
) -> list[Substitution]:
    """`secrets` may include a header's other words, so only its long values are masked."""
    values = {each for each in secrets if len(each) >= _MIN_SUBSTRING_LENGTH}
    substitutions = [build_literal_substitution(each, MASKED) for each in values]
    substitutions += [
        _build_word_substitution(each, _WORD_START)
        for each in set(short_secrets) - values
        if not _LOW_ENTROPY_VALUE.fullmatch(each)
    ]
    return sorted(substitutions, key=lambda each: (-len(each.literal), each.literal))


def _build_word_substitution(
    secret: str, lookbehind: str, lookahead: str = _WORD_END
) -> Substitution:
    literal = re.escape(secret)
    # The first lookahead is cheaper than `lookbehind`, and fails at most positions.
    pattern = re.compile(f"(?={literal})(?:{lookbehind}){literal}{lookahead}")
    return Substitution(secret, pattern, MASKED, is_secret=True)


def split_secrets(value: str) -> list[str]:
    """`value` may be a header such as `Bearer KEY` or `NAME=VALUE; NAME=VALUE`."""
    return re.split(r"[\s;,]|=(?=[^=])", value)


def build_variable_substitutions(environments: Iterable[Mapping[str, str]]) -> list[Substitution]:
    """Return substitutions for the secrets among the variables in `environments`."""
    words: list[str] = []
    secrets: list[str] = []
    anchored_substitutions = []
    for name, value in {item for each in environments for item in each.items()}:
        if _SETTING_ASSIGNMENT.fullmatch(f"{name}={value}"):
            continue
        for password in _URL_PASSWORD.findall(value):
            secrets.append(password)
            anchored_substitutions.append(
                _build_word_substitution(password, "(?<=:)(?<!mailto:)", "(?=@)")
            )
        if _SECRET_VARIABLE.search(name) and (value := value.strip()):
            secrets.append(value)
            words += split_secrets(value)
            if len(value) < _MIN_SUBSTRING_LENGTH:
                prefixes = (f"(?<={re.escape(name + each)})" for each in _ASSIGNMENT_SEPARATORS)
                anchored_substitutions.append(_build_word_substitution(value, "|".join(prefixes)))
        elif _POSSIBLE_SECRET_VARIABLE.search(name):
            words += filter(_RANDOM_VALUE.match, split_secrets(value))
    return build_secret_substitutions(words + secrets, secrets) + anchored_substitutions


def build_path_substitution(path: str, placeholder: str) -> Substitution:
    pattern = re.compile(_PATH_START + re.escape(path) + _PATH_END) if path else _NO_MATCH
    return Substitution(path, pattern, placeholder)


def build_directory_substitutions(directory: str, home: str) -> list[Substitution]:
    """The root directory is never replaced, but a replay can restore a placeholder to it."""
    slug = re.sub("[^a-zA-Z0-9]", "-", os.path.realpath(directory))
    paths = [
        (variant.rstrip("/"), placeholder)
        for path, placeholder in ((directory, DIRECTORY), (home, HOME))
        for variant in dict.fromkeys((path, os.path.realpath(path)))
        if path.startswith("/")
    ]
    paths.sort(key=lambda pair: -len(pair[0]))
    substitutions = [build_path_substitution(path, placeholder) for path, placeholder in paths]
    # Agents name a project's own files after its directory, as in `projects/-home-me-app`.
    pattern = re.compile(f"(?<=/){slug}{_PATH_END}") if slug != "-" else _NO_MATCH
    return [*substitutions, Substitution(slug, pattern, DIRECTORY_SLUG)]


@memoize(256)
def build_date_substitution(day: date) -> Substitution:
    spellings = "|".join(re.escape(day.strftime(each)) for each in _DATE_FORMATS)
    pattern = re.compile(rf"(?:(?:{day:%A}|{day:%a}),? )?(?<!\d)(?:{spellings})(?!\d)")
    return Substitution(str(day.year), pattern, "{{payonce:date}}")
