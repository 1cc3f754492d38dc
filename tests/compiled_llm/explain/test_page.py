import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from compiled_llm.cli.main import main
from tests.support import zoo
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# In one call, as a round trip for each click would take most of the test's time.
CLICK_THROUGH = """(clicks) => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    return [0, 1, 2, 6].flatMap((call) => {
        all(".pipeline button")[call].click();
        return all("#passes button").map((_, pass) => {
            all("#passes button")[pass].click();
            for (const node of all(".node").slice(-clicks)) node.dispatchEvent(new Event("click"));
            return [all(".drawing svg").length, all(".node.selected").length];
        });
    });
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        # Chromium's sandbox does not start for root.
        browser = playwright.chromium.launch(
            executable_path=chromium, args=OFFLINE, chromium_sandbox=os.geteuid() != 0
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, folder):
    """Fails on any console message, uncaught error, or request for more than the page itself."""
    page, address, seen = browser.new_page(), (folder / "index.html").as_uri(), []
    page.on("console", lambda message: seen.append(message.text))
    page.on("pageerror", lambda error: seen.append(str(error)))
    page.on("request", lambda request: seen.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert seen == [address]


def section(page, name):
    page.locator("nav").get_by_text(name).click()
    return page.locator("main").inner_text()


def test_a_rewritten_node_leads_to_its_model_line_and_its_code(browser, explained):
    with opened(browser, explained.folder) as page:
        assert page.locator(".pipeline button").all_inner_texts() == ["0", "", "2", "", "2", "", "3"]
        section(page, "Passes")
        page.get_by_role("button", name="fuse_silu_mul").click()
        assert "fused_linear" in page.locator(".node.added").text_content()
        page.locator(".node.removed", has_text="silu").click()
        assert "self.gate(self.gate_up_proj(x)" in page.locator("#source .marked").inner_text()
        line = page.locator("#generated .marked").inner_text()
        assert "fused_linear.cpu(" in line and "silu" in line


def test_a_norm_leads_to_the_matmul_that_took_it_over(browser, explained):
    with opened(browser, explained.folder) as page:
        section(page, "Passes")
        page.get_by_role("button", name="fuse_norm_matmul").click()
        assert ["+norm" in text for text in page.locator(".node.added").all_text_contents()] == [True] * 2
        became = set()
        for norm in page.locator(".node.removed", has_text="rms_norm").all():
            norm.click()
            assert "fused_linear.cpu(" in page.locator("#generated .marked").inner_text()
            became.add(page.locator("#generated .choices").inner_text().partition("Became ")[2].strip())
        assert became == {"fused_linear.cpu +norm +silu.", "fused_linear.cpu +norm."}


@pytest.mark.parametrize("clicks", [1, slow(1000)])
def test_each_piece_is_drawn_around_each_pass_and_its_nodes_can_be_clicked(browser, explained, clicks):
    with opened(browser, explained.folder) as page:
        passes = len(explained.report["pass_matches"])
        assert page.evaluate(CLICK_THROUGH, clicks) == [[2, 1]] * 4 * passes


def test_each_section_shows_its_facts_and_the_name_stays_text(browser, explained):
    facts = {
        "Passes": "where the pattern has aten.add",
        "Profile": "compiled_llm.paged_attention.cpu",
        "Buckets": "FULL_AND_PIECEWISE",
        "Start-up": "Compile cache: ",
        "Config": "<img src=x>",
    }
    with opened(browser, explained.folder) as page:
        assert page.locator("h1").inner_text() == explained.model
        for name, fact in facts.items():
            text = section(page, name)
            assert fact in text and "NaN" not in text and "undefined" not in text
            assert page.locator("img").count() == 0


@pytest.mark.slow
def test_an_eager_engine_has_a_profile_and_no_pieces(browser, tiny_llama, tmp_path):
    assert main(["explain", tiny_llama, "-O0", "--output", str(tmp_path)]) == 0
    with opened(browser, tmp_path) as page:
        assert "aten.mm" in page.locator("main").inner_text()
        assert "No pieces" in section(page, "Pieces")
        assert "No graph is captured" in section(page, "Buckets")
        assert "not used" in section(page, "Start-up")


@pytest.mark.slow
def test_the_page_of_a_real_model_is_small(browser, tmp_path):
    assert main(["explain", "HuggingFaceTB/SmolLM2-135M-Instruct", "--output", str(tmp_path)]) == 0
    assert (tmp_path / "index.html").stat().st_size < 5e6
    with opened(browser, tmp_path) as page:
        assert page.locator(".pipeline button").count() == 61


@pytest.mark.slow
def test_an_imported_model_leads_to_the_lines_of_transformers(browser, tmp_path, capsys):
    model, folder = zoo.save(tmp_path / "model", "granite"), tmp_path / "explained"
    flags = "--device cpu --max-num-seqs 2 --cudagraph-capture-sizes 1 --skip-tokenizer-init"
    assert main(["explain", model, *flags.split(), "--output", str(folder)]) == 0
    assert re.search(r"left to ATen +add, mul", capsys.readouterr().out)
    with opened(browser, folder) as page:
        listed = section(page, "ATen")
        assert "modeling_granite.py:" in listed and "self.residual_multiplier" in listed
        section(page, "Passes")
        page.get_by_role("button", name="fuse_silu_mul").click()
        page.locator(".node.removed", has_text="silu").click()
        assert "self.act_fn(self.gate_proj(x))" in page.locator("#source .marked").inner_text()
