from compiled_llm.bench.report import print_report


def test_a_table_aligns_its_columns_and_leaves_unknown_figures_empty(capsys):
    rows = [{"name": "{a}", "share": None}, {"name": "longer", "share": 0.5}]
    print_report({"model": "m", "rows": rows}, False, rows={"": "{name}", "share": "{share:.0%}"})
    assert capsys.readouterr().out.splitlines() == ["model: m", "", "        share", "{a}", "longer    50%"]
