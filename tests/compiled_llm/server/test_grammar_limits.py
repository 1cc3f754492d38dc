import string

from tests.support.grammars import ref_chain, rule_chain
from tests.support.servers import user


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_a_grammar_past_the_limits_gets_a_400_and_the_most_tools_work(scripted):
    def ask(**options):
        return scripted.ask("/v1/chat/completions", {"messages": user("x"), "max_tokens": 2} | options)

    for options in (
        {"structured_outputs": {"json": ref_chain(2500)}},
        {"structured_outputs": {"grammar": rule_chain(10_000)}},
        {"tool_choice": "required", "tools": [tool("f", ref_chain(2500))]},
    ):
        status, reply = ask(**options)
        assert status == 400 and "MiB of stack" in reply["error"]["message"], reply
    names = [*string.ascii_letters, *map(str, range(76))]  # Short, as the prompt lists them.
    status, reply = ask(tool_choice="required", tools=[tool(name, ref_chain(5)) for name in names])
    assert status == 200, reply
