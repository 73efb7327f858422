"""The report in real browsers: choosing heads, and reading their numbers."""

import pytest
import torch
from selenium.webdriver import Keys

from browsers import until
from byte_model import byte_tokenizer
from headscope.reporting import report
from own_model import OwnModel
from report_pages import NAME, QUICK, TEXT, channels, expect_head, number, table_heads
from tiny import HEADS, LAYERS, build, random_ids, tiny_model

pytestmark = pytest.mark.slow

NAMES = [f"{layer}.{head}" for layer in range(LAYERS) for head in range(HEADS)]


def names(heads):
    return list(map(repr, heads))


def column(page, name):
    index = page.texts("#table th").index(name)
    return dict(zip(table_heads(page), page.texts(f"#table td:nth-child({index + 1})"), strict=True))


def test_it_opens_on_all_heads_with_their_roles_and_markup_stays_text(result, show):
    page = show(result)
    expect_head(page, repr(result.probe_scores.top("prefix_matching", 1)[0]))
    titles = page.each("#map a", "e.title.split(' · ')")
    assert [title[0] for title in titles] == NAMES
    assert {title[0] for title in titles if "induction" in title} == set(names(result.roles["induction"]))
    assert 0 < len(result.roles["induction"]) < len(NAMES)
    assert (page.text("#text"), page.text("h1"), page.driver.title) == (TEXT, NAME, f"{NAME} · headscope")
    assert not page.texts("img")


def test_back_restores_the_menus_together_with_their_data(result, show, tmp_path):
    page = show(result, "1.2")
    page.choose("#colour", "entropy (text)")
    page.choose("#source", "the text")
    (tmp_path / "elsewhere.html").write_text("<p>Elsewhere")
    page.driver.get((tmp_path / "elsewhere.html").as_uri())
    for come_back in (page.driver.back, page.driver.refresh):
        come_back()
        expect_head(page, "1.2")
        assert page.texts("option:checked") == ["entropy (text)", "the text"]
        assert column(page, "max_weight")["1.2"] == f"{result.text_scores['max_weight'][1, 2]:.3f}"
        assert f"entropy {result.text_scores['entropy'][1, 2]:.3f}" in page.each("#map a", "e.title")[HEADS + 2]


def test_the_keyboards_focus_stays_in_sight(result, show):
    page = show(result)
    page.resize(1280, 420)  # so that the table scrolls
    page.click("#table [aria-label='ablation effect']")
    order = names(result.effects.top("effect", 99))
    assert table_heads(page) == order
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    expect_head(page, order[1])
    assert page.can_see("#head-title:focus")
    page.press(Keys.TAB, Keys.ENTER)
    assert (page.text("#table :focus"), page.can_see(":focus")) == (order[1], True)
    page.press("]" * 16)
    expect_head(page, order[-1])
    assert (page.text("#table :focus"), page.can_see(":focus")) == (order[-1], True)
    assert page.each("#table-box", "e.scrollTop > 0") == [True]
    for name in order[-2:5:-1]:
        page.press(Keys.TAB, shift=True)
        assert (page.text(":focus"), page.can_see(":focus")) == (name, True)

    page.focus("#partners .link a")
    page.press("[")
    expect_head(page, order[-2])
    assert page.texts("#circuit :focus")


def test_arrow_keys_walk_the_map_with_a_clear_mark_and_the_address_follows(result, show):
    page = show(result, "1.2")
    for key, name in [(Keys.RIGHT, "1.3"), (Keys.DOWN, "2.3"), (Keys.DOWN, "2.3"), (Keys.HOME, "2.0")]:
        page.press(key)
        expect_head(page, name)
    assert page.driver.current_url.endswith("#2.0")
    [(shadow, outline)] = page.each("#map :focus", "['boxShadow', 'outlineWidth'].map((x) => getComputedStyle(e)[x])")
    gap, ring = (channels(each)[-1] for each in shadow.split("px, "))
    assert ring - max(gap, *channels(outline)) >= 3  # pixels that show beyond the mark of the chosen head


def test_an_unknown_head_is_named_and_a_link_is_shown(result, show):
    page = show(result, "1.2")
    assert page.each("#notice", "e.hidden") == [True]
    page.run("location.hash = '9.99'")
    for _ in range(2):
        until(lambda: page.can_see("#notice"))
        assert "no head 9.99. Its layers are 0 to 2, each with heads 0 to 5" in page.text("#notice")
        assert page.text("#head-name").removeprefix("Head ") in page.text("#notice").split("shows")[1]
        page.driver.refresh()
    page.click("#map a", 7)
    assert page.each("#notice", "e.hidden") == [True]
    page.click("#head-link")
    assert page.can_see("#shared-link")
    assert page.each("#shared-link", "e.value") == [page.driver.current_url.split("#")[0] + "#1.1"]


def test_the_first_screen_says_what_a_head_and_its_role_are(result, show):
    page = show(result)
    assert "An attention head lets each token (the query) look at tokens (the keys)" in page.text("#introduction")
    assert page.text("#lesson p").startswith("An induction head continues a pattern.")
    assert page.texts("#lesson .query text, #lesson .key text") == ["Byron", "key", "Ada", "query"]
    assert all(map(page.can_see, ("#introduction", "#lesson p", "#lesson svg")))
    assert "those copies" not in page.run("document.body.innerText")


def test_bars_share_one_scale(result, show):
    page = show(result, "1.2")
    rows = page.each("#head-scores td:has(i)", "[e.textContent, e.querySelector('i').style.cssText]")
    assert len(rows) == 14
    assert [channels(bar)[0] / 100 for _, bar in rows] == pytest.approx([float(text) for text, _ in rows], abs=6e-4)
    assert len(set(page.each("#head-scores i", "e.offsetWidth"))) == 1
    expected = [scores["max_weight"][1, 2].item() for scores in (result.probe_scores, result.text_scores)]
    assert list(map(float, page.texts("[data-score=max_weight] td"))) == pytest.approx(expected, abs=6e-4)
    assert number(page.text("#effect strong")) == pytest.approx(result.effects["effect"][1, 2].item(), abs=6e-4)


def test_the_map_takes_its_colours_from_any_score_and_the_legend_explains_them(result, show):
    page = show(result)
    page.choose("#colour", "entropy (text)")
    red = torch.tensor(list(map(channels, page.each("#map a", "e.style.background"))))[:, 0]
    assert (red[result.text_scores["entropy"].flatten().argsort()].diff() <= 0).all()
    assert red.min() < 10
    page.choose("#colour", "ablation effect")
    red, _, blue = torch.tensor(list(map(channels, page.each("#map a", "e.style.background")))).T
    assert torch.equal(red > blue, result.effects["effect"].flatten() > 0)
    low, zero, high, *words = page.texts("#map-legend span")
    assert -number(low) == number(high) == pytest.approx(result.effects["effect"].abs().max().item(), abs=6e-4)
    assert (zero, words) == ("0", ["loss falls", "no effect", "loss rises"])


def test_a_divergence_starts_at_zero_and_every_dash_has_its_reason(show):
    page = show(report(tiny_model("bert"), [5, 6, 7, 8]), "0.0")
    page.choose("#colour", "ablation effect")
    low, _, *words = page.texts("#map-legend span")
    assert (low, words) == ("0", ["no effect", "predictions change"])
    assert page.texts("[data-score=induction] td")[1] == "\N{EN DASH} no token repeats"
    page.choose("#source", "the text")
    assert set(column(page, "induction").values()) == {"\N{EN DASH}"}
    assert "duplicate_token, prefix_matching, induction: no token repeats" in page.text("#table-missing")
    assert page.texts("[data-side=writers]") == ["None: there is no earlier layer."] * 3


def test_the_page_says_what_is_not_available(show):
    page = show(report(OwnModel(), [5, 6, 7]), "0.0")
    assert "Ablation is not available" in page.text("#effect")
    assert "Composition is not available" in page.text("#partners")
    assert "Promoted tokens are not available" in page.text("#examples-note")
    assert page.text("#examples-note").startswith("A faint example says little")  # of only 3 tokens
    assert page.texts("#examples .trivial") == page.texts("#examples button") != []


def test_choosing_a_role_brings_its_heads_first(named_model, result, show):
    threshold = round(result.probe_scores["duplicate_token"].flatten().topk(6).values[4:].mean().item(), 6)
    result = report(named_model, random_ids(9), thresholds={"duplicate": threshold}, **QUICK)
    best = names(result.probe_scores.top("duplicate_token", 5))
    page = show(result, next(name for name in NAMES if name not in best))
    page.click("[data-role=duplicate] button")
    expect_head(page, best[0])
    assert table_heads(page) == page.texts("[data-role=duplicate] a") == best
    assert len(page.texts("#map a:not(.dimmed)")) == len(best)
    assert f"duplicate_token ≥ {threshold}" in page.text("[data-role=duplicate] p")
    assert page.text("#lesson p").startswith("A duplicate head")
    page.click("[data-role=duplicate] button")
    assert table_heads(page)[: len(best)] == best != table_heads(page)


def test_the_table_sorts_both_ways_on_either_input(result, show):
    page = show(result)
    page.click("#table [aria-label=distance]")
    assert table_heads(page) == names(result.probe_scores.top("distance", 99))
    page.press(Keys.ENTER)
    page.choose("#source", "the text")
    assert table_heads(page) == names(result.text_scores.top("distance", 99, largest=False))
    assert page.text("#table [aria-sort=ascending]") == "distance"


def test_on_a_phone_the_heads_column_stays_and_nothing_overflows(result, show):
    page = show(result, "1.2")
    page.resize(420, 800)
    assert page.run("document.documentElement.scrollWidth") <= 420
    page.hover("#table tbody td:last-child")
    assert page.each("#table-box", "e.scrollLeft > 400") == [True]
    assert page.can_see("#table tbody a")
    page.click("#map a", 3)
    assert page.can_see("#head-title")


def test_the_dark_theme_follows_the_system_or_the_button(result, show):
    def brightness():
        styles = "['color', 'backgroundColor'].map((x) => getComputedStyle(e)[x])"
        [(ink, paper)], cells = page.each("#panel", styles), page.each("#map a", "e.style.background")
        [pixel] = page.each("#pattern canvas", "[...e.getContext('2d').getImageData(e.width - 1, 0, 1, 1).data]")
        return [sum(each[:3]) / 3 > 128 for each in (channels(ink), channels(paper), channels(cells[0]), pixel)]

    page = show(result, "1.2")
    assert brightness() == [False, True, True, True]
    page.click("#theme")
    assert brightness() == [True, False, False, False]
    if page.browser == "chromium":  # Firefox takes its system's theme only at the start
        dark = {"name": "prefers-color-scheme", "value": "dark"}
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [dark]})
        try:
            show(result, "1.2")
            assert brightness() == [True, False, False, False]
        finally:
            page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_a_line_runs_as_most_of_its_letters_do_and_the_query_hides_no_neighbour(named_model, show):
    text = "שלום if (a < b) return;\nok שלום עולם!\nill"
    page = show(report(named_model, text, tokenizer=byte_tokenizer(), **QUICK), "0.0")
    lefts = page.each("#text span", "e.getClientRects()[0].left")
    assert lefts[0] < lefts[text.index("if")] < lefts[text.index(";")]
    assert lefts[text.index("!")] < lefts[text.index("עולם")] < lefts[text.index("ok")]
    assert page.text("#text") == text
    page.click("#text span", -2)
    [(outline, shadow)] = page.each("#text .query", "['outlineStyle', 'boxShadow'].map((x) => getComputedStyle(e)[x])")
    sideways = [channels(each)[3:4] + channels(each)[5:] for each in shadow.split("px, ")]  # offset, blur and spread
    assert (outline, sideways) == ("none", [[0, 0, 0]] * 2)


def test_a_head_that_the_model_lacks_has_no_circuit(show):
    model = build("lfm2", {"intermediate_size": 32, "num_key_value_heads": 2, "full_attn_idxs": [1]})
    page = show(report(model, random_ids(9), ablation="none"), "0.5")
    assert page.text("#partners") == page.text("#lesson") == "This layer has no such attention head."
