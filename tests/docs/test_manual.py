"""What holds for every page of the manual, a new one too."""

import functools
import re
import tomllib

import pytest

from tests.support import manual
from tests.support.manual import PAGES, ROOT, Snippet, prose_of, snippets, text_of

MAX_PAGES = 16
OURS = re.compile(r"gpucache(?:-server)?(?: [a-z][\w-]*)*")


@functools.cache
def places_followed_elsewhere():
    """A place that needs a scene, or has more to assert, is followed by a test of its own."""
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    return re.findall(r'reader\.follow\("(.*?)"\)', tests)


@pytest.mark.parametrize("page", [each for each in PAGES if snippets(each)])
def test_a_page_s_snippets_run(reader, page):
    places = [each for each in places_followed_elsewhere() if each.partition("#")[0] == page]
    followed = [snippet for place in places for snippet in snippets(place)]
    script = "".join(each.text for each in snippets(page, "sh") if each not in followed)
    uses_a_server = re.search("^gpucache ", script, re.MULTILINE)
    if uses_a_server and not re.search("^gpucache-server", script, re.MULTILINE):
        reader.serve()
    reader.follow(page, but=followed)


def test_the_manual_is_short_and_the_readme_leads_to_every_page():
    pages = {f"docs/{each.name}" for each in (ROOT / "docs").glob("*.md")}
    assert len(pages) <= MAX_PAGES
    assert pages == set(re.findall(r"\((docs/[\w-]+\.md)", text_of("README.md#the-manual")))


def test_the_pages_that_other_files_name_exist():
    folders = ["benchmarks", "deploy", "examples", "gpucache", "scripts"]
    for path in (each for folder in folders for each in (ROOT / folder).rglob("*")):
        if path.suffix in (".py", ".sh", ".service", ".toml", ".txt", ".yaml"):
            for place in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text()):
                assert text_of(place), path


def test_the_architecture_names_real_files_and_every_package():
    route = text_of("docs/architecture.md#one-get-from-the-engine-to-the-bytes")
    files = re.findall(r"`([\w/]+\.py)`", route)
    assert files and [each for each in files if not (ROOT / "gpucache" / each).exists()] == []
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    rows = re.findall(r"^\| (`.*?) \|", text_of("docs/architecture.md#packages"), re.MULTILINE)
    layers = [" | ".join(re.findall(r"\w+", row)) for row in rows]
    assert layers == linter["contracts"][0]["layers"]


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
def test_the_commands_flags_and_files_that_a_page_mentions_exist(page):
    mentions = re.findall(r"`([^`]+)`", prose_of(page))
    for snippet in snippets(page, "") + snippets(page, "text"):
        mentions += snippet.text.splitlines() if "[--" in snippet.text else []
    for mention in (" ".join(each.split()) for each in mentions):
        if re.match("gpucache(-server)? ", mention):
            known = flags_of(OURS.match(mention)[0])
            assert set(re.findall(r"--[\w-]+", mention)) <= known, mention
        elif re.match(r"\S*python3? |\S+/", mention):
            manual.check_without_running(mention.split())


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            assert text_of(f"{target}#{anchor}"), link


def test_a_section_ends_at_the_next_heading_of_its_level(tmp_path):
    first = "## One\n```sh\n# two\n```\n### Inner\n"
    (page := tmp_path / "page.md").write_text(f"# Title\n{first}## Two\nend\n")
    assert [text_of(f"{page}#one"), text_of(f"{page}#two")] == [first, "## Two\nend\n"]
    with pytest.raises(LookupError):
        text_of(f"{page}#three")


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
