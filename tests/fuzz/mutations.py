"""Small random changes to bytes and to JSON."""

from pathlib import Path
from re import findall

import payonce

_PACKAGES = ("cache", "config", "fallback", "formats", "pricing")
_SOURCES = [path for name in _PACKAGES for path in Path(*payonce.__path__, name).rglob("*.py")]
# Every word that the parsers compare with, so that a new field is fuzzed as soon as it is read.
STRING_LITERALS = sorted(
    {word for p in _SOURCES for word in findall(r'"([\w./:-]{1,40})"', p.read_text())}
)
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 0.5, 7.0, 1e308, 10**10, 2**63, 10**400),
    *("", " ", "\0", "é€😀", "1h", "data:audio/wav;base64,AAAA", "https://host.invalid/a.pdf"),
    *([], {}, [[]], [{}], [None], [1, 2], ["a"]),
]
ODD_BYTES = [
    *(b"\n", b"\r", b"\n\n", b"\r\n\r\n", b"data:", b"data: [DONE]\n\n", b"event: error\n"),
    *(bytes([byte]) for byte in b'\0\xff\xc2\xb2\x85 \t"\\{}[],;=:.-+e$09_%&'),
    *(b"\\ud800", b"NaN", b"inf", b"1e999999999", b"9" * 40, b"9" * 5000, b"[" * 2000),
]


def mutate_bytes(random, data):
    for _ in range(random.randint(1, 3)):
        start, other = (random.randint(0, len(data)) for _ in range(2))
        end = start + random.choice((0, 0, 1, 4, 40, len(data)))
        filler = random.choice((b"", random.choice(ODD_BYTES), data[other : other + 40]))
        data = data[:start] + filler + data[end:]
    return data


def build_random_value(random, depth=3):
    kind = random.randrange(5 if depth else 3)
    if kind < 3:
        return random.choice(ODD_VALUES if kind else STRING_LITERALS)
    values = [build_random_value(random, depth - 1) for _ in range(random.randint(1, 3))]
    return values if kind == 3 else {random.choice(STRING_LITERALS): value for value in values}


def mutate_json(random, node):
    """A copy that differs in one node."""
    if isinstance(node, dict) and random.random() < 0.95:
        name = random.choice([*node] if node and random.random() < 0.65 else STRING_LITERALS)
        return {**node, name: mutate_json(random, node.get(name))}
    if isinstance(node, list) and node and random.random() < 0.85:
        at = random.randrange(len(node))
        return [*node[:at], mutate_json(random, node[at]), *node[at + random.randint(0, 1) :]]
    return build_random_value(random)
