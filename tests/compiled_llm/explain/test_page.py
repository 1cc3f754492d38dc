import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.compiled_llm.explain.conftest import explain
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Chromium ignores more than 200 changes of the address in 10 s, and a test clicks faster.
    "--disable-ipc-flooding-protection",
]
# In one call, as a round trip for each click would take most of the test's time. It returns what is wrong.
CLICK_THROUGH = """(clicks) => {
    const all = (selector) => [...document.querySelectorAll(selector)], faults = [];
    const click = (element) => element.dispatchEvent(new MouseEvent("click", { cancelable: true }));
    const eachOf = (links, action) => all(links).forEach((_, at) => (click(all(links)[at]), action()));
    const check = () => {
        if (/NaN|undefined|\\[object/.test(all("main")[0].innerHTML)) faults.push(location.hash);
        if (document.documentElement.scrollWidth > innerWidth) faults.push(`too wide: ${location.hash}`);
    };
    eachOf("nav a", check);
    click(all("nav a")[0]);
    eachOf("[aria-label=Pieces] a", () => eachOf("[aria-label=Passes] a", () => {
        for (const node of all(".node.call_function").slice(-clicks)) {
            click(node);
            if (all(".node[aria-current], aside.open").length !== 2) faults.push(location.hash);
        }
        check();
    }));
    return faults;
}"""
FIRST_RSQRT = "#tab=pieces&piece=2&pass=fuse_add_rms_norm&side=before&node=rsqrt_default"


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
def opened(browser, folder, fragment="", width=1280, height=800):
    """Fails on any console message, uncaught error, or request for more than the page itself."""
    page = browser.new_page(viewport={"width": width, "height": height})
    address, seen = (folder / "index.html").as_uri(), set()
    page.on("console", lambda message: seen.add(message.text))
    page.on("pageerror", lambda error: seen.add(str(error)))
    page.on("request", lambda request: seen.add(request.url.partition("#")[0]))
    page.goto(address + fragment)
    yield page
    page.close()
    assert seen == {address}


def section(page, name):
    page.locator("nav").get_by_text(name).click()
    return page.locator("main").inner_text()


def choose(page, name):
    page.locator("main").get_by_role("link", name=name).first.click()


def kernels(page):
    return page.get_by_role("toolbar", name="Kernels").get_by_role("button").all_inner_texts()


def chosen(page):
    return [each.text_content() for each in page.locator("[aria-current=true]").all()]


def focus(page):
    """The name of its group, and its text."""
    return page.evaluate(
        "[document.activeElement.closest('[role=toolbar]')?.ariaLabel, document.activeElement.textContent]"
    )


def test_a_rewritten_node_leads_to_its_model_line_and_its_code(browser, explained):
    with opened(browser, explained.folder) as page:
        assert page.locator(".call").all_inner_texts() == ["0", "", "2", "", "2", "", "3"]
        section(page, "Passes")
        choose(page, "fuse_silu_mul")
        assert "fused_linear" in page.locator(".node.added").text_content()
        page.locator(".node.removed", has_text="silu").click()
        assert "self.gate(self.gate_up_proj(x)" in page.locator("#source .marked").inner_text()
        line = page.locator("#generated .marked").inner_text()
        assert "fused_linear.cpu(" in line and "silu" in line


def test_a_norm_and_the_add_before_it_lead_to_different_matmuls(browser, explained):
    adds, norms = (
        "fused_linear.cpu +residual self_attn.o_proj",
        "fused_linear.cpu +norm +silu mlp.gate_up_proj",
    )
    with opened(browser, explained.folder, "#piece=2&pass=fuse_add_rms_norm") as page:
        page.locator(".node.removed", has_text="rsqrt").first.click()
        assert kernels(page) == [norms] and "'silu'" in page.locator("#generated .marked").inner_text()
        page.locator(".node.removed", has_text="rsqrt").last.click()
        assert kernels(page) == ["fused_linear.cpu +norm self_attn.qkv_proj"]
        page.locator(".node.removed", has_text="add").first.click()
        assert kernels(page) == [adds]
        page.locator(".node.added", has_text="add_rms_norm").first.click()
        assert (
            kernels(page) == [adds, norms] and "silu" not in page.locator("#generated .marked").inner_text()
        )
        page.get_by_role("button", name=norms).click()
        assert "'silu'" in page.locator("#generated .marked").inner_text()
        page.locator(".node", has_text="view").first.click()
        assert "computes nothing" in page.locator("#generated").inner_text()
        assert page.locator("#generated .marked").count() == 0


def test_the_address_names_the_view_for_a_link_a_reload_and_back(browser, explained):
    with opened(browser, explained.folder, "#tab=profile&piece=0&graph=final") as page:
        history = []
        for action in (
            lambda: section(page, "Pieces"),
            lambda: choose(page, "piece 2"),
            lambda: choose(page, "fuse_add_rms_norm"),
            page.locator(".node.removed", has_text="rsqrt").first.click,
        ):
            history.append(chosen(page))
            action()
        last = chosen(page)
        assert page.url.endswith(FIRST_RSQRT) and len(last) == 4
        page.reload()
        assert chosen(page) == last and "+norm +silu" in kernels(page)[0]
        for earlier in reversed(history):
            page.go_back()
            expect(page.locator("[aria-current=true]")).to_have_text(earlier)
        page.go_forward()
        expect(page.locator("[aria-current=true]")).to_have_text(history[1])


def test_a_link_to_what_the_report_lacks_says_so_as_text(browser, explained):
    with opened(browser, explained.folder, "#tab=constructor&piece=99&pass=<img src=x>&node=%") as page:
        notice = 'no tab "constructor" and no pass "<img src=x>" and no piece "99" and no node "%"'
        assert notice in page.locator("#notice").inner_text() and page.locator("img").count() == 0
        assert page.locator(".node").count() > 0


def test_the_keyboard_reaches_a_pass_and_a_node_and_keeps_its_focus(browser, explained):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return focus(page)

    with opened(browser, explained.folder, "#piece=0&pass=eliminate_noops") as page:
        assert press("Tab", "ArrowRight", "Enter") == ["Sections", "Passes"] and "tab=passes" in page.url
        assert press("ArrowLeft", "Space") == ["Sections", "Pieces"]
        assert press("Tab", "ArrowRight", "ArrowRight", "Enter")[1].startswith("piece 2")
        assert press("Tab", "ArrowRight", "Enter") == ["Passes", "fuse_add_rms_norm"]
        group, text = press("Tab", "Tab", *["ArrowDown"] * 4, "Enter")
        assert (group, text[:5]) == ("Nodes: Before", "rsqrt") and page.url.endswith(FIRST_RSQRT)
        assert press("Tab", "Enter")[1].startswith("add_rms_norm")
        group, text = press("Tab", "Tab", "End", "Enter")
        assert group == "Kernels" and "+silu" in text
        assert press("Escape")[1].startswith("add_rms_norm") and "node=" not in page.url
        section(page, "Passes")
        page.get_by_role("link", name="fuse_silu_mul").focus()
        assert press("Enter") == ["Passes", "fuse_silu_mul"]


@pytest.mark.parametrize("width", [900, 1280])
def test_labels_code_and_details_can_be_read(browser, explained, width):
    with opened(browser, explained.folder, "#piece=2&pass=fuse_add_rms_norm", width, 750) as page:
        node = page.locator(".node.removed", has_text="rsqrt").first
        node.click()
        for part in (node, page.locator("aside"), page.locator("#generated .marked")):
            expect(part).to_be_in_viewport(ratio=0.99)
        node.hover()  # which fails if the details cover it
        assert page.evaluate(
            "[...document.querySelectorAll('pre')].every((e) => e.scrollWidth <= e.clientWidth)"
        )
        height = node.locator(".caption").bounding_box()["height"]
        page.get_by_role("button", name="Zoom in").click()
        assert 11 <= height < node.locator(".caption").bounding_box()["height"]


def test_a_pass_with_no_match_says_why_and_marks_where(browser, explained):
    with opened(browser, explained.folder, "#piece=2&pass=fuse_lora_matmul") as page:
        assert "LoRA is off" in page.locator("#verdict").inner_text()
        assert ["fused_linear" in text for text in page.locator(".node.miss").all_text_contents()] == [
            True
        ] * 4
        choose(page, "drop_unsampled_rows")
        assert "This piece is unchanged; the pass changes piece 3." in page.locator("#verdict").inner_text()
        assert page.locator(".drawing").count() == 1
        choose(page, "Final graph")
        assert page.locator(".node", has_text="+norm").count() == 2
        section(page, "Passes")
        page.locator("tr", has_text="fuse_gelu_mul").get_by_text("Show in the graph").click()
        assert "+silu" in page.locator(".node.miss[aria-current]").text_content()


@pytest.mark.parametrize("clicks", [1, slow(1000)])
def test_every_view_is_drawn_and_fits_a_narrow_window(browser, explained, clicks):
    with opened(browser, explained.folder, width=900) as page:
        assert page.evaluate(CLICK_THROUGH, clicks) == []


def test_the_page_alone_shows_each_sections_facts_and_the_users_text_as_text(browser, explained, tmp_path):
    shutil.copy(explained.folder / "index.html", tmp_path)
    facts = {
        "Passes": "where the pattern has aten.add",
        "Profile": "compiled_llm.paged_attention.cpu",
        "Buckets": "FULL_AND_PIECEWISE",
        "Config": "</script><img/src=x>",
    }
    with opened(browser, tmp_path) as page:
        assert page.locator("h1").inner_text() == "…/script><img src=x>"
        for name, fact in facts.items():
            assert fact in section(page, name) and page.locator("img").count() == 0


def test_a_cache_miss_says_why_and_shows_the_ordinary_start_apart(browser, explained):
    with opened(browser, explained.folder, "#tab=startup") as page:
        cache, ordinary, dumping = page.locator("main .card").all_inner_texts()
        assert "Compile cache: miss" in cache and f"Why: {explained.report['cache_miss_reason']}." in cache
        assert "loaded the program from the compile cache" in ordinary and "trace" not in ordinary
        assert "wrote the dump" in dumping and "trace" in dumping


def test_an_eager_engine_has_a_profile_and_no_pieces(browser, other_runs):
    with opened(browser, other_runs("-O0").folder, width=900) as page:
        assert "aten.mm" in page.locator("main").inner_text()
        assert "No pieces" in section(page, "Pieces")
        assert "No graph is captured" in section(page, "Buckets")
        assert "not used" in section(page, "Start-up")
        assert page.evaluate(CLICK_THROUGH, 1) == []


def test_an_imported_model_leads_to_the_lines_of_transformers(browser, other_runs):
    run = other_runs("granite")
    assert re.search(r"left to ATen +add, mul", run.summary)
    assert "site-packages" not in (run.folder / "index.html").read_text()
    with opened(browser, run.folder) as page:
        listed = section(page, "ATen")
        assert "modeling_granite.py:" in listed and "self.residual_multiplier" in listed
        section(page, "Passes")
        choose(page, "fuse_silu_mul")
        page.locator(".node.removed", has_text="silu").click()
        assert "self.act_fn(self.gate_proj(x))" in page.locator("#source .marked").inner_text()
        assert "+silu" in kernels(page)[0] and kernels(page)[0].endswith(" mlp.gate_proj+up_proj")
    nodes = [node for stage in run.report["stages"] for piece in stage["pieces"] for node in piece["nodes"]]
    weights = {node["op"] for node in nodes if node.get("role") == "state"}
    assert "model.norm.weight" in weights and not any(re.search(r"\bp\d", name) for name in weights)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_vision_model_says_that_its_tower_is_left_out(browser, other_runs, family):
    run = other_runs(family)
    assert "The vision tower is left out" in run.summary
    with opened(browser, run.folder, width=900) as page:
        assert "The vision tower is left out" in page.locator("header").inner_text()
        assert "Matches in the vision tower" in section(page, "Passes")
        assert section(page, "Start-up").count("vision tower") == 2
        assert page.evaluate(CLICK_THROUGH, 3) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel"),
    [("mamba2", "scan"), ("bert", "encoder_attention"), ("-O3", "rope"), ("no Inductor", "rope")],
)
def test_other_kinds_of_engine_give_a_sound_page(browser, other_runs, name, kernel):
    with opened(browser, other_runs(name).folder, width=900) as page:
        assert page.evaluate(CLICK_THROUGH, 3) == []
        assert f"compiled_llm.{kernel}" in section(page, "Profile")


@pytest.mark.slow
def test_the_page_of_a_real_model_is_small(browser, tmp_path):
    explain("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "")
    assert (tmp_path / "index.html").stat().st_size < 5e6
    with opened(browser, tmp_path) as page:
        assert page.locator(".call").count() == 61
