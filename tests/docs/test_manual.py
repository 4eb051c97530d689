"""What holds for every page of the manual, a new one too."""

import functools
import re

import pytest

from tests.support import manual
from tests.support.manual import PAGES, ROOT, Snippet, prose_of, snippets

# A page that needs a scene, or has more to assert, is followed by a test of its own.
FOLLOWED_ELSEWHERE = {
    page
    for path in (ROOT / "tests").rglob("test_*.py")
    for page in re.findall(r'^    reader\.follow\("(.*?)"\)$', path.read_text(), re.MULTILINE)
}
OURS = re.compile(r"gpucache(?:-server)?(?: [a-z][\w-]*)*")


@pytest.mark.parametrize("page", [each for each in PAGES if each not in FOLLOWED_ELSEWHERE])
def test_a_page_s_snippets_run(reader, page):
    script = "".join(each.text for each in snippets(page, "sh"))
    uses_a_server = re.search("^gpucache ", script, re.MULTILINE) or snippets(page, "python")
    if uses_a_server and not re.search("^gpucache-server", script, re.MULTILINE):
        reader.serve()
    reader.follow(page)


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_escapes_by_its_fence(page):
    assert not re.search("```|~~~", prose_of(page))
    for snippet in snippets(page, "") + snippets(page, "text"):
        is_synopsis = "[--" in snippet.text
        typed = r"^(\$ |gpucache(-server)? (--|[a-z-]+( --|$))|(\S*/)?python3? |pip |import )"
        assert is_synopsis or not re.search(typed, snippet.text, re.MULTILINE), (
            f"mark the fence at line {snippet.line} as sh or python"
        )


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_flags_that_a_page_mentions_exist(page):
    mentions = re.findall(r"`([^`]+)`", prose_of(page))
    for snippet in snippets(page, "") + snippets(page, "text"):
        mentions += snippet.text.splitlines() if "[--" in snippet.text else []
    for mention in (" ".join(each.split()) for each in mentions):
        if re.match("gpucache(-server)? ", mention):
            known = flags_of(OURS.match(mention)[0])
            assert set(re.findall(r"--[\w-]+", mention)) <= known, mention
        elif re.match(r"\S*python3? ", mention):
            manual.check_without_running(mention.split())


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, link


@pytest.mark.parametrize(
    ("language", "text", "told"),
    [
        ("sh", "make docs", "give it a line in NOT_RUN"),
        ("sh", "gpucache bench --no-such-flag", "unrecognized arguments"),
        ("sh", "python benchmarks/no_such.py", "there is no"),
        ("sh", "gpucache status", "no server address"),
        ("console", "$ gpucache --version\n0\n", None),
        ("bash", "true", "nothing runs bash"),
        ("toml", "host_memry = 1", "unknown key"),
        ("python", "import gpucache\ngpucache.no_such_name", "no_such_name"),
    ],
)
def test_a_wrong_snippet_fails(reader, language, text, told):
    with pytest.raises(Exception, match=told):
        reader.take(Snippet(language, text, 1))


@functools.cache
def flags_of(command):
    status, said = manual.call([*command.split(), "--help"])
    assert status == 0, said
    return set(re.findall(r"--[\w-]+", said))
