"""Prints a benchmark's result, as JSON or as facts and tables."""

import json
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from compiled_llm.config.engine import EngineConfig
from compiled_llm.explain import machine

# By heading, the template that a row fills in. A cell stays empty if a field of its template is None.
Columns = Mapping[str, str]


def facts_of(config: EngineConfig, measured: bool = True) -> dict[str, Any]:
    """The model and the machine, whose limits take some seconds to measure."""
    describe = machine.describe if measured else machine.identify
    return {"model": config.model_config.model, **describe(config.device_config.device)}


def print_report(result: Mapping[str, Any], as_json: bool, **tables: Columns) -> None:
    """Under the name of each table, `result` has its rows: dicts or dataclasses."""
    plain = json.dumps(result, indent=2, default=vars)
    if as_json:
        print(plain)
        return
    for name, value in json.loads(plain).items():
        if name in tables:
            print(f"\n{_table(value, tables[name])}")
        else:
            print(f"{name}: {value:g}" if isinstance(value, float) else f"{name}: {value}")


def aligned(figures: Mapping[str, Any]) -> str:
    width = max(map(len, figures))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in figures.items())


def _table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> str:
    padded = []
    for heading, template in columns.items():
        fields = [field for _, field, _, _ in Formatter().parse(template) if field]
        cells = [heading]
        for row in rows:
            cells.append("" if any(row[field] is None for field in fields) else template.format_map(row))
        is_number = len(fields) == 1 and ":" in template
        pad, width = str.rjust if is_number else str.ljust, max(map(len, cells))
        padded.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
