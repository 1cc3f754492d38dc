"""Respells what pydantic and its kin write in a JSON schema, in terms that llguidance can enforce."""

import re
from typing import Any

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLD_A_MAP = ("properties", "patternProperties", "$defs", "definitions")
# Formats that say what a string is for, and that any text has.
FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_UUID_OF_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def respelled(schema: Any) -> Any:
    """A copy that allows no value which the schema refuses."""
    if not isinstance(schema, dict):
        return schema
    result = {key: _inside(key, value) for key, value in schema.items()}
    kind = result.get("format")
    if kind in FREE_FORMATS:
        del result["format"]
    elif isinstance(kind, str) and re.fullmatch("uuid[1-8]", kind) and "pattern" not in result:
        result["pattern"] = _UUID_OF_VERSION % result.pop("format")[-1]
    if result.get("propertyNames") == {"type": "string"}:
        del result["propertyNames"]
    match result:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)} if "anyOf" not in result:
            # A tag that has a default is not listed as required, but only it keeps the options apart.
            del result["discriminator"], result["oneOf"]
            result["anyOf"] = [{"allOf": [option, {"required": [tag]}]} for option in options]
    return result


def _inside(key: str, value: Any) -> Any:
    if key in _HOLD_A_MAP and isinstance(value, dict):
        return {name: respelled(each) for name, each in value.items()}
    if key in (*_HOLD_A_LIST, "items") and isinstance(value, list):
        return list(map(respelled, value))
    return respelled(value) if key in _HOLD_ONE else value
