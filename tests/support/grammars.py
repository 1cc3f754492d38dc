"""Structured outputs that are deep, wide or cyclic, each at a given size."""

import functools


def ref_chain(size, last=None):
    links = {
        str(i): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(size)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(size): last or {"type": "string"}}}


def rule_chain(size, name="r"):
    links = "".join(f'{name}{i}: "a" {name}{i + 1}\n' for i in range(size))
    return f'start: {name}0\n{links}{name}{size}: "b"'


def _nested(size, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(size), {"type": "null"})


def ref_cycle(size):
    return {"json": ref_chain(size, {"$ref": "#/$defs/0"})}


def bare_ref_cycle(size):
    links = {str(i): {"allOf": [{"$ref": f"#/$defs/{(i + 1) % size}"}]} for i in range(size)}
    return {"json": {"$ref": "#/$defs/0", "$defs": links}}


def nested_schema(size):
    return {"json": _nested(size, lambda inner: {"type": "array", "items": inner})}


def nested_text(size):
    return {"json": '{"items": ' * size + "{}" + "}" * size}


def nested_choice(size):
    return {"choice": _nested(size, lambda inner: [inner, inner])}


def product_of_alternatives(size):
    return {"json": {"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in "abc"]} for i in range(size)]}}


def schema_in_lark(size):
    links = ", ".join(f'"{i}": {{"items": {{"$ref": "#/$defs/{(i + 1) % size}"}}}}' for i in range(size))
    return {"grammar": f'start: %json {{"$ref": "#/$defs/0", "$defs": {{{links}}}}}'}


def long_array(size):
    return {"json": {"type": "array", "minItems": size**2, "items": {"type": "string", "maxLength": size**3}}}


def nested_regex(size):
    return {"regex": "(" * size + "a|b" + "){2,9}" * size}


def chain_of_rules(size):
    return {"grammar": rule_chain(size)}


def chain_of_terminals(size):
    return {"grammar": rule_chain(size, "T")}


def nested_lark(size):
    return {"grammar": "start: " + "(" * size + '"a"' + ")+" * size}


def gbnf_cycle(size):
    return {"grammar": "root ::= r0\n" + "".join(f'r{i} ::= "a" r{(i + 1) % size}?\n' for i in range(size))}


def nested_gbnf(size):
    return {"grammar": "root ::= " + "(" * size + "[ab]" + f"){{{size}}}" * size}


HOSTILE_FORMS = (
    ref_cycle,
    bare_ref_cycle,
    nested_schema,
    nested_text,
    nested_choice,
    product_of_alternatives,
    schema_in_lark,
    long_array,
    nested_regex,
    chain_of_rules,
    chain_of_terminals,
    nested_lark,
    gbnf_cycle,
    nested_gbnf,
)
