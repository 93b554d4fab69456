"""Seeded mutation fuzzing. AGRISEG_FUZZ_SECONDS extends each test to that much CPU time."""

import itertools
import json
import os
import random
import re
import time

_JSON_VALUES = (
    *(
        None,
        True,
        "",
        " ",
        "x",
        "\0",
        "\ud800",
        "../..",
        "a" * 300,
        "void",
        "1",
        [],
        [[]],
        [None],
        {},
        {"a": 1},
    ),
    *(
        0,
        -1,
        1,
        2,
        255,
        256,
        65536,
        2**31,
        2**64,
        10**400,
        0.5,
        -1e9,
        1e-300,
        1e308,
        float("inf"),
        float("nan"),
    ),
    *([1, 2, 3], [300, -1, 0.5], ["a", "b", "c"], [[1, 2]], [[0, 0, 9, 9, 0, 9]]),
)
_TOKENS = (
    *(
        b"",
        b"-1",
        b"0",
        b"1e999",
        b"nan",
        b"0.5",
        b"999999999",
        b"9" * 5000,
        b"\0",
        b"\xff",
        b"\x1b",
        b"void",
    ),
    *(b'"', b",", b";", b"\n", b"\r", b"#", b"<", b"&", b"[" * 2000, b"{", b": ", b"*a", b"rgb(999,0,0)"),
)


def get_fuzz_iterations(count):
    """Yield a seeded random generator for each of at least `count` iterations."""
    deadline = time.process_time() + float(os.environ.get("AGRISEG_FUZZ_SECONDS", 0))
    for seed in itertools.takewhile(lambda n: n < count or time.process_time() < deadline, itertools.count()):
        yield random.Random(seed)


def mutate_bytes(content, rng):
    """Replace a value in JSON, tokens in other text, or bytes in binary content, which may also be truncated."""
    if content.startswith(b"{") and rng.random() < 0.9:
        return _mutate_json(content, rng)
    if content.isascii() and rng.random() < 0.8:
        tokens = re.findall(rb"[\w.]+|.", content, re.DOTALL)
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice(rng.choice([_TOKENS, _TOKENS, tokens]))
        return b"".join(tokens)
    mutated = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        mutated[rng.randrange(len(mutated))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(mutated[: rng.randrange(len(mutated))] if rng.random() < 0.1 else mutated)


def _mutate_json(content, rng):
    def walk_entries(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                yield from walk_entries(container[key])

    document = json.loads(content)
    container, key = rng.choice(list(walk_entries(document)))
    if rng.random() < 0.15:
        del container[key]
    elif isinstance(container[key], str) and container[key] and rng.random() < 0.4:
        position = rng.randrange(len(container[key]))
        container[key] = (
            container[key][:position]
            + chr(rng.randrange(40, 120))
            + container[key][position + rng.choice([1, 999]) :]
        )
    else:
        container[key] = rng.choice(_JSON_VALUES)
    return json.dumps(document).encode()
