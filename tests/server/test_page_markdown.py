"""The page's Markdown renderer, in a real browser."""

import random
import re
from importlib.resources import files

import pytest
from markdown_it import MarkdownIt

from tests.server.browser import browser as browser

# Elements are written back as HTML, with only the attributes that are asked for.
HARNESS = """(texts, kept) => texts.map((text) => {
    const root = element("div", renderMarkdown(text));
    for (const node of root.querySelectorAll("*")) {
        const others = node.getAttributeNames().filter((name) => kept && !kept.includes(name));
        others.forEach((name) => node.removeAttribute(name));
    }
    return root.innerHTML;
})"""
ORDINARY = [
    "# Title\n\nSome *light*, **heavy**, ***both***, __under__, _score_ and ~~gone~~ words.",
    "**Bold with *more* inside** and *the **other** way*; **Label:** value, **open and * alone",
    "Use `a * b` or `` ` `` and \\*stars\\*; 2 * 3 * 4, snake_case_name, a < b & c",
    "Steps:\n1. One\n   - nested\n   - twice\n     1. deep\n2. Two\n\n   More.\n\n- other\n- list\n\nEnd",
    "> Quoted **text**\n>\n> - item\n>> deeper\n\n---\n\n* * *\n\n###### Small\n\n#hashtag",
    "```python\ndef f():\n    return '**<b>**'\n\n# no heading\n```\nAfter\n\n````\n```\n````",
    "1. Run:\n   ```sh\n   ls *\n   ```\n2. Done",
    "| A | B |\n|:--|--:|\n| `a\\|b` | **2** |\n| | x \\| y |\n\nA | B\n-- | --\n1 | 2",
    'See [the *docs*](https://example.org/a_(b)?c=1&d "title") or <https://example.org/x>.',
    "这是**重点**内容，*très* bien",
]


@pytest.fixture(scope="module")
def render(browser):
    page = browser.new_page()
    source = files("fastlook._server.page").joinpath("markdown.js").read_text("utf-8")
    page.add_script_tag(content=f"{source}\nwindow.render = {HARNESS}")
    return lambda texts, kept=None: page.evaluate("([texts, kept]) => render(texts, kept)", [texts, kept])


def test_ordinary_markdown_has_the_structure_that_markdown_it_gives(render):
    def structure(html):
        html = re.sub(r' (style|class|title)="[^"]*"| /(?=>)|</?(p|div)>', "", html).replace("&quot;", '"')
        return re.sub(r"\n*(<[^>]+>)\n*", r"\1", html).replace("s>", "del>").replace("\n", "")

    oracle = MarkdownIt("js-default")
    for text, html in zip(ORDINARY, render(ORDINARY, ["href"]), strict=True):
        assert structure(html) == structure(oracle.render(text))


def test_transcripts_and_formulas_stay_as_written(render):
    texts = [
        "Line one\nLine two",
        '{\n    "path": "C:\\\\new\\"s",\n    "size": 2\n}',
        "2*3*4 and 2**3**4, card ****1234, Name: ________ Date: ________, ~5 to ~6",
        "$a_{i} *b* c_{j}$ and \\(x_{1} *y* \\)",
        "$$\na *b*\n- c\n$$",
        "a | b",
    ]
    assert render(texts, []) == [f"<p>{text}</p>" for text in texts]
    numbered, prices, ragged = render(["3. a\n7. b", "$5 *or* $6", "|a|\n|-|\n|1|2|"], ["value"])
    assert re.findall(r'value="(\d)"', numbered) == ["3", "7"]
    assert prices == "<p>$5 <em>or</em> $6</p>"
    assert "<td>1</td><td>2</td>" in ragged


def test_an_html_table_keeps_its_grid_and_nothing_else(render):
    whole = (
        '<table onclick="x()">\n<tr><th colspan="2" style="color:red">A &amp; B</th></tr>\n'
        "<tr><td rowspan=2>1<br>2<td><img src=x></td></tr></table> after"
    )
    assert render([whole, "<table><tr><td>cut sh"], ["colspan", "rowspan", "onclick", "style"]) == [
        '<div><table><tbody><tr><th colspan="2">A &amp; B</th></tr><tr><td rowspan="2">1\n2</td>'
        "<td>&lt;img src=x&gt;</td></tr></tbody></table><p>after</p></div>",
        "<div><table><tbody><tr><td>cut sh</td></tr></tbody></table></div>",
    ]


def test_links_open_apart_and_pictures_are_not_loaded(render):
    (html,) = render(["![cat](https://example.org/c.png) (https://example.org/a_b)."], ["href", "rel"])
    link = '<a href="https://example.org/{}" rel="noopener noreferrer">{}</a>'
    assert html == f"<p>{link.format('c.png', 'cat')} ({link.format('a_b', 'https://example.org/a_b')}).</p>"


def test_no_mixture_of_markup_makes_a_live_element_or_loses_a_word(render):
    pieces = [
        *(
            "*",
            "**",
            "_",
            "~~",
            "`",
            "```\n",
            "\n",
            "\n\n",
            " ",
            "> ",
            "- ",
            "1. ",
            "# ",
            "|",
            "\n|-|-|\n",
            "$",
            "\\",
        ),
        *(
            "[",
            "](",
            ")",
            "![a](",
            "[a](javascript:x())",
            "[a](data:text/html,x)",
            "https://example.org ",
            '"',
        ),
        *(
            "\n<table>",
            "</table>",
            "<tr>",
            "<td onclick=x>",
            "<script>",
            "<img src=x onerror=x>",
            "&lt;b&gt;",
        ),
    ]
    draw = random.Random(0)
    texts = ["".join(draw.choices([*pieces, *[" é "] * 4], k=40)) for _ in range(400)]
    allowed = {"p", "em", "strong", "del", "code", "pre", "a", "hr", "blockquote", "ul", "ol", "li", "div"}
    allowed |= {"h1", "table", "thead", "tbody", "tr", "th", "td"}
    for text, html in zip(texts, render(texts), strict=True):
        for tag, attributes in re.findall(r"<(\w+)([^>]*)>", html):
            assert tag in allowed, text
            found = dict(re.findall(r'(\w+)="([^"]*)"', attributes))
            assert found.keys() <= {"dir", "class", "tabindex", "value", "href", "title", "target", "rel"}, (
                text
            )
            assert found.get("href", "https://").startswith("https://"), text
        if not re.search("```.*é", text):  # what follows a fence names a language
            assert html.count("é") == text.count("é"), text


def test_a_model_that_repeats_itself_does_not_break_the_page(render):
    units = ["> ", "- ", "*a ", "*", "[", "[a](https://", "` ``", "\\(", "$ ", "|", "<table>", "<td ", " "]
    texts = [unit * 5000 + "end" for unit in units] + ["*a " * 5000 + "b* " * 5000 + "end"]
    assert all("end" in html for html in render(texts, []))
