"""The HTML reports, in Chromium. Without one these tests are skipped, except in CI."""

import os
import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import tracefold
from model_pairs import layers
from support import SAMPLES, floats, parse, save

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</title></style></svg><script>document.title=1</script><img src=x>\"' {{7*7}} &lt; [a](b) *c* \u202e\n"
SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\n", "\\n")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Open a file, by default without JavaScript. It may ask for nothing else, and cause no complaint."""
    pages, events = [], []

    def open_page(path, **options):
        address = Path(path).resolve().as_uri()
        page = browser.new_page(**{"java_script_enabled": False, "offline": True} | options)
        pages.append(page)
        page.on("request", lambda request: request.url == address or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert events == []


@pytest.fixture
def optimized():
    tracefold.optimize(save(layers(range(12)), "m.onnx"), "out.onnx", report="r.html", verify=False)
    return "r.html"


def diff_page(a, b):
    Path("diff.html").write_text(tracefold.diff(a, b).render("html"))
    return "diff.html"


def rows(page, title):
    found = page.get_by_role("group", name=title).locator("tbody tr")
    return [[cell.strip() for cell in row.split("\t")] for row in found.all_inner_texts()]


def ops_drawn(region, side):
    return sorted(region.locator(f".{side} .node .name").all_text_contents())


def test_equal_regions_are_drawn_once_and_counted(visit, optimized):
    page = visit(optimized)
    rule = page.locator("details", has=page.locator(".before .name", has_text="Reshape"))
    assert "12 times, first at the Reshape node '/encoder/layer.0/Reshape_7'" in rule.inner_text()
    assert (ops_drawn(rule, "before"), ops_drawn(rule, "after")) == (["Concat", "Reshape", "Shape"], [])
    assert page.locator("dd").first.inner_text() == "109 → 73"
    assert ["float weights", "1.6 kB", "1.6 kB", ""] in rows(page, "Bytes by part")


def test_the_keyboard_reaches_and_works_everything(visit, optimized):
    page = visit(optimized)
    stops = page.locator("a, summary, [tabindex]")
    for index in range(stops.count()):
        page.keyboard.press("Tab")
        assert stops.nth(index).evaluate("e => e.matches(':focus') && getComputedStyle(e).outlineStyle") == "solid"
    drawing = page.locator("details").last.locator("svg").first
    assert drawing.is_visible()
    page.keyboard.press("Enter")
    assert not drawing.is_visible()
    page.get_by_role("link", name="Rewrites").press("Enter")
    assert page.locator(":target").inner_text() == "Rewrites"


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(visit, optimized, scheme):
    colours = """() => [...document.querySelectorAll('main *')].filter(e => e.firstChild?.nodeValue?.trim()).map(e => {
        if (e.matches('text')) return [e, e.parentNode.querySelector('rect')].map(each => getComputedStyle(each).fill);
        let behind = e;
        while (getComputedStyle(behind).backgroundColor == 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
        return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor];
    })"""
    for path in (optimized, diff_page(layers(range(2)), layers(range(2), swapped=[1], seed=1))):
        pairs = [list(map(luminance, pair)) for pair in visit(path, color_scheme=scheme).evaluate(colours)]
        assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5
        assert {text < behind for text, behind in pairs} == {scheme == "light"}


def test_boxes_hold_their_text_and_keep_apart_even_on_a_phone(visit):
    page = visit(diff_page(layers(range(4)), layers([0, 3])), viewport={"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert page.locator("g").evaluate_all("all => all.every(g => g.getBBox().width <= g.children[1].getBBox().width)")
    boxes = page.locator("rect").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
    assert len(boxes) > 14
    for a, b in combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]


def test_variants_are_listed_by_program(cli, visit):
    paths = [save(layers(range(2), swapped=[1] * (seed > 1), seed=seed), f"{seed}.onnx") for seed in range(3)]
    cli("optimize", *paths, "--promote", "-o", "out", "--no-verify", "--report", "r.html")
    page = visit("r.html")
    assert page.locator("summary .count", has_text="model").all_inner_texts() == ["2 models", "1 model"]
    assert "@15_Erf was replaced by @15_Tanh, in encoder.layer.1" in page.inner_text("main")
    assert ["w0q", "it differs between the models"] in rows(page, "Promoted")


def test_constants_that_were_folded_copied_or_left(cli, visit):
    graph = "(float[900] x) => (float[900] y) { r = Sqrt(k) f = ConstantOfShape(s) y = Max(x, r, f) }"
    cli("optimize", save(parse(graph, k=4.0, s=[900]), "m.onnx"), "--report", "r.html")
    page = visit("r.html")
    assert ["r", "constant_folding gave 2.0"] in rows(page, "Folded")
    assert rows(page, "Not folded") == [["@1_ConstantOfShape", "it would store 3,600 bytes and free 8"]]
    cli("optimize", SAMPLES / "shared_bias.onnx", "--train", "--report", "r.html")
    assert len(rows(visit("r.html"), "Copied")) == 4


def test_a_failed_gate_leads_with_its_cause(cli, visit):
    flags = ["--history", "ci.db", "--no-verify", "-o", "out.onnx", "--report", "r.html"]
    cli("optimize", save(layers(range(2)), "old.onnx"), *flags)
    cli("optimize", save(layers(range(2), swapped=[1]), "new.onnx"), *flags, "--max-compiles", 0, status=3)
    assert "@15_Erf was replaced by @15_Tanh" in visit("r.html").locator(".card").first.inner_text()


def test_a_later_run_replaces_what_a_page_lists(cli):
    for seed in range(2):
        cli("optimize", save(layers([0], seed=seed), "a&b.onnx"), "--no-verify", "--report", "r.html")
    assert tracefold.diff("a&b.opt.onnx", tracefold.optimize(layers([0], seed=1)).model).verdict == "identical"


def test_the_curves_of_a_training_run(visit):
    data = {"h0": floats(16, 4), "target": floats(16, 4, seed=1)}
    result = tracefold.train(layers([0]), data, "t.onnx", validation=data, epochs=3, batch_size=4, report="r.html")
    page = visit("r.html")
    heights = [float(point.split(",")[1]) for point in page.get_attribute(".steps polyline", "points").split()]
    assert np.corrcoef(heights, result.report["losses"])[0, 1] == pytest.approx(-1, abs=1e-3)
    assert page.locator(".validation circle").count() == len(rows(page, "validation loss")) == 4


def hostile(op, value, name=HOSTILE):
    """Return a model in which every name is hostile: of a weight, an input, an axis, a node and its module."""
    model = parse(f"(float[N,2] x) => (float[N,2] y) {{ i = Identity(x) m = Mul(i, w) y = {op}(m) }}", w=value)
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = f"x{name}"
    graph.initializer[0].name = graph.node[1].input[1] = f"w{name}"
    for info in (*graph.input, *graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = name
    for index, node in enumerate(graph.node):
        node.name = f"/{name}/{index}"
    model.metadata_props.add(key=name, value=op)
    return model


def test_names_stay_text_in_html(cli, visit):
    before, after = hostile("Abs", [1.0, 2.0]), hostile("Exp", [1.0, 3.0])
    source = save(before, "<b>&lt;.onnx")
    cli("optimize", source, "--promote-input", "w*", "--report", "optimize.html")
    data = {f"x{HOSTILE}": floats(4, 2), "target": floats(4, 2)}
    tracefold.train(source, data, "t.onnx", batch_size=2, report="train.html")
    for path in ("optimize.html", "train.html", diff_page(source, after)):
        page = visit(path, java_script_enabled=True)
        assert page.locator("script, img, b:empty").count() == 0
        assert source in page.title()
        assert SHOWN in page.inner_text("main")


@pytest.mark.parametrize("name", [HOSTILE, f"`{HOSTILE}", f"```\n{HOSTILE}``"])
def test_names_stay_text_in_markdown(name):
    text = tracefold.diff(hostile("Abs", [1.0, 2.0], name), hostile("Exp", [1.0, 3.0], name)).render("markdown")
    page = MarkdownIt().render(text)
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "p", "strong", "ul", "li", "pre", "code"}
    assert (page.count("<li>"), page.count("<strong>"), page.count("<pre>")) == (3, 1, 1)
    assert "&lt;img src=x&gt;&quot;' {{7*7}} &amp;lt; [a](b) *c*" in page
