"""vLLM's ways of writing flags: with underscores, as dotted keys of JSON, and in a YAML file."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fulmen.chat.literals import CONSTANTS

_DOTTED = re.compile(r"(--?[A-Za-z][\w-]*)\.([\w.-]+)(\+)?(?:=(.*))?", re.DOTALL)


def with_dashes(words: Sequence[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    name = re.compile(r"^--[\w-]+(?=$|[=.])")
    dashed = [name.sub(lambda match: match[0].replace("_", "-"), word) for word in words[:end]]
    return [*dashed, *words[end:]]


def _value_of(text: str) -> object:
    """JSON, Python's constants, or else a string. A template would take "False" for true."""
    try:
        return json.loads(CONSTANTS.get(text, text))
    except ValueError:
        return text


def undotted(words: Sequence[str]) -> list[str]:
    """`--flag.a.b 1` becomes `--flag '{"a": {"b": 1}}'`, joined with that flag's other keys.
    `--flag.a+ x,y` adds strings to a list."""
    objects: dict[str, dict[str, Any]] = {}
    plain, rest = [], iter(words)
    for word in rest:
        if not (match := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        text = next(rest, "") if match[4] is None else match[4]
        *path, last = match[2].split(".")
        place = objects.setdefault(match[1], {})
        for key in path:
            if not isinstance(place := place.setdefault(key, {}), dict):
                raise ValueError(f"{word}: {key} already has a value")
        if not match[3]:
            place[last] = _value_of(text)
        elif isinstance(items := place.setdefault(last, []), list):
            items += text.split(",")
        else:
            raise ValueError(f"{word}: {last} already has a value")
    for word in plain:
        if (flag := word.partition("=")[0]) in objects:
            raise ValueError(f"{flag} is given both whole and by dotted keys; expected one form")
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _flags_in(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each key's flag, and its words. Values keep their spelling: 0123 is not the octal 83."""
    import yaml

    try:
        loader = yaml.SafeLoader(path.read_bytes())
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} has no keys; expected lines such as `port: 8000`")
        seen = set()
        for key, node in root.value if root else ():
            name, dot, keys = str(key.value).partition(".")
            flag = f"--{name.replace('_', '-')}{dot}{keys}"
            if flag in seen:
                raise ValueError(f"{path}, line {key.start_mark.line + 1}: {key.value} comes twice")
            seen.add(flag)
            value = loader.construct_object(node, deep=True)
            if flag == "--config":
                raise ValueError(f"{path} names another config; expected all flags in one file")
            if dot:
                is_spelled = isinstance(node, yaml.ScalarNode) and not isinstance(value, bool)
                yield (
                    flag,
                    [f"{flag}={node.value if is_spelled else json.dumps(value, default=str)}"],
                )
            elif isinstance(value, bool):
                opposite = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]
                yield flag, [flag if value else opposite]
            elif isinstance(value, dict):
                yield flag, [f"{flag}={json.dumps(value, default=str)}"]
            elif isinstance(value, list) and value:
                texts = (
                    json.dumps(item, default=str) if isinstance(item, dict | list) else own.value
                    for item, own in zip(value, node.value, strict=True)
                )
                yield flag, [f"{flag}={text}" for text in texts]
            elif flag == "--api-key" and not value and value != 0:  # It must not open the server.
                yield flag, [f"{flag}="]
            elif value is not None:
                yield flag, [f"{flag}={node.value}"]
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}, line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from None


def expanded(words: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Plain flags for `parser`, which reports what is wrong."""
    finder = argparse.ArgumentParser(prog=parser.prog, add_help=False)
    finder.add_argument("--config", type=Path, action="append", default=[])
    try:
        words = undotted(words)
        for path in reversed(finder.parse_known_args(words)[0].config):
            given = {word.partition("=")[0] for word in words}
            stored = [each for flag, each in _flags_in(path) if flag not in given]
            words = [*undotted([word for each in stored for word in each]), *words]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return words
