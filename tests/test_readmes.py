"""Runs what the documents show.

Each `$ command` of a console block must exit 0, or as a preceding `<!-- exit N -->` says, and print the text
that follows it, in which `...` stands for anything. A file's Python blocks run as one script. `<!-- not
run: REASON -->` exempts a block.
"""

import re
import subprocess

import pytest

from ci.bootstrap import ROOT
from ci.environments import get_pinned_environment
from ci.projects import PACKAGES, TIERKIT

BLOCK = re.compile(r"(?:<!-- ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STACK_OF = {
    ROOT / "README.md": "mindspore-torch",
    **{project.directory / "README.md": project.stack for project in (TIERKIT, *PACKAGES)},
}


def name(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("readme", STACK_OF, ids=name)
def test_what_a_readme_shows_runs(readme, checkout):
    commands, script = [], ""
    for comment, language, body in BLOCK.findall(readme.read_text()):
        if comment.startswith("not run"):
            continue
        if language == "python":
            script += body
        elif language == "console":
            code = int(comment.split()[1]) if comment.startswith("exit") else 0
            for text in re.split(r"(?m)^\$ ", body.replace("\\\n", ""))[1:]:
                command, _, output = text.partition("\n")
                commands.append((command, code, output))
    if script:
        (checkout / "readme.py").write_text(script)
        commands.append(("python readme.py", 0, ""))
    assert commands
    variables = get_pinned_environment(STACK_OF[readme]).variables
    for command, code, output in commands:
        done = subprocess.run(
            command, shell=True, cwd=checkout, env=variables, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == code, f"$ {command}\n{done.stdout}\n{done.stderr}"
        remaining = done.stdout
        for part in map(str.strip, output.split("...")):
            assert part in remaining, f"$ {command}\n{done.stdout}"
            remaining = remaining[remaining.index(part) + len(part) :]


@pytest.mark.parametrize("page", [*STACK_OF, *sorted(ROOT.glob("docs/*.md"))], ids=name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\((?!https?:)(.+?)\)", text)):
        linked = page.parent / target if target else page
        assert linked.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for target in set(re.findall(r"(?:^|`|\$ )make ([a-z][\w-]*)(?:`|$|  | [A-Z])", text, re.MULTILINE)):
        subprocess.run(["make", "-n", target], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
