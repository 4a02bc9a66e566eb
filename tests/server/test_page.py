import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import jaxgpt

CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
MARKUP = "<b>a</b>&amp;"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page()
        browser.close()


def test_a_visit(page, launch, names):
    _, client = launch("--token", "sesame")
    url, requests, faults = str(client.base_url), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.goto(url)
    page.fill("#token", "sesame")
    page.get_by_text("Unlock").click()

    page.fill("#text", f"{names}\n{MARKUP}")
    page.select_option("#preset", "microgpt")
    page.click("#load")
    page.fill("#steps", "150")
    page.click("#train")
    expect(page.locator("#progress")).to_contain_text("Step 150 of 1,000")
    expect(page.locator("polyline.train")).to_have_attribute(
        "points", re.compile(r"^(\S+ ){149}\S+$")
    )

    page.fill("#prompt", "Z")
    page.click("#sample")
    expect(page.locator("#error")).to_contain_text("'Z' is not in the model's vocabulary")
    page.fill("#prompt", MARKUP)
    page.fill("#seed", "1")
    page.click("#sample")
    run = jaxgpt.load("run")
    samples = run.sample(prompt=MARKUP, seed=1)
    expect(page.locator(".sample")).to_have_text([MARKUP + sample.text for sample in samples])
    assert page.locator("#samples b").count() == 0
    colours = page.locator(".drawn").evaluate_all(
        "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    )
    assert len(set(colours)) > 5

    page.locator(".drawn").first.hover()
    expect(page.locator("#picked")).to_contain_text(f"{samples[0].probabilities[0]:.1%}")
    shown = page.locator(".attending span").evaluate_all(
        "spans => spans.map(span => Number(span.style.getPropertyValue('--weight')))"
    )
    weights = jaxgpt.inspect(run, MARKUP).attention[:, :, -1].mean((0, 1))
    assert shown[: len(weights)] == pytest.approx(0.8 * weights / weights.max(), abs=1e-5)
    assert not any(shown[len(weights) :])

    page.get_by_text("Load as a new run").click()
    expect(page.locator("#run")).to_contain_text("run-2")
    expect(page.locator("#progress")).to_contain_text("Step 0 of")
    assert jaxgpt.load("run").step == 150

    page.get_by_role("link", name="API").click()
    expect(page.locator(".opblock-summary-path", has_text="/sample")).to_be_visible()
    assert not faults
    assert all(request.startswith((url, "data:")) for request in requests)


def test_a_block_without_attention(page, launch):
    Path("still.py").write_text(
        "import jaxgpt\n"
        "jaxgpt.register_block('still', lambda model: {}, lambda p, x, view, model: x)"
    )
    jaxgpt.load_plugin("still.py")
    jaxgpt.train(jaxgpt.preset(model={"block": "still"}), "run", stop_at=0)
    _, client = launch("--plugin", "still.py")
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(str(client.base_url))
    page.click("#sample")
    page.locator(".drawn").first.hover()
    expect(page.locator("#picked")).to_contain_text("was picked with", timeout=20_000)
    assert not faults and page.locator(".attending").count() == 0
