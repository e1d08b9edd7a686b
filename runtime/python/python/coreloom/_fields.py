"""Keyword arguments as the fields of a model in RON, which the library then reads and checks."""

import json
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import ConfigError


def model_fields(
    cpus: str | Iterable[int] | None, reserve: int | None, fields: Mapping[str, object]
) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    if sum(it is not None for it in (cpus, reserve, given.get("place"))) > 1:
        raise ConfigError("give only one of cpus, reserve and place")
    if cpus is not None:
        given["place"] = f"ExplicitMask(cpus: {_literal(_cpu_list(cpus))})"
    if reserve is not None:
        given["place"] = f"Reserved(cores: {operator.index(reserve)})"
    values = (value if isinstance(value, str) else _literal(value) for value in given.values())
    return "\n".join(f"{name}: {value}," for name, value in zip(given, values, strict=True))


def _cpu_list(cpus: str | Iterable[int]) -> str:
    if isinstance(cpus, str):
        return cpus
    if not isinstance(cpus, Iterable):
        raise ConfigError(
            f'cpus={cpus} could be a count or a CPU; write reserve={cpus} or cpus="{cpus}"'
        )
    return ",".join(str(operator.index(cpu)) for cpu in cpus)


def _literal(value: object) -> str:
    """RON spells numbers, strings, lists and maps as JSON does."""

    def plain(other: Any) -> object:
        if hasattr(other, "tolist"):
            return other.tolist()
        return os.fspath(other)

    return json.dumps(value, ensure_ascii=False, default=plain)
