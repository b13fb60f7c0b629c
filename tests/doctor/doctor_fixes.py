"""Following a printed fix to the letter, as a user would."""

import re
import shlex
import textwrap

_REPLACE = re.compile(r"Replace .+?:(\d+) with:")


def alternatives(fix):
    """Split a fix at each "Or", and keep the parts that have code."""
    return [part for part in re.split(r"\n(?=Or\b)", fix) if "\n    " in part]


def steps(fix):
    """Each sentence that has lines to paste, with those lines."""
    return [
        (sentence, textwrap.dedent(code))
        for sentence, code in re.findall(r"^(\S.*)\n((?:    .*\n)+)", fix + "\n", re.M)
    ]


def is_complete(fix):
    """Whether a fix can be followed to the letter, and isn't a pattern to adapt."""
    whole = r"^Replace |change the import|top of the script|^    (flatload run|export) "
    return bool(re.search(whole, fix, re.M)) and "Do this to each" not in fix


def edited(text, fix):
    """The text of a script after the changes that a fix gives in full. Patterns are left to the caller."""
    lines = text.splitlines(keepends=True)
    for sentence, code in steps(fix):
        if place := _REPLACE.fullmatch(sentence):
            lines[int(place[1]) - 1] = re.match(" *", lines[int(place[1]) - 1])[0] + code
        elif "change the import" in sentence or "top of the script" in sentence:
            lines[max(i for i, line in enumerate(lines) if line.startswith(("import ", "from ")))] += code
    return "".join(lines)


def follow(fix, script, words):
    """Change a script as a fix says. Return the arguments for `python` and the variables to run it with."""
    script.write_text(edited(script.read_text(), fix))
    variables = {}
    for _, code in steps(fix):
        if code.startswith("flatload run"):
            words = ["-m", *shlex.split(code)]
        elif code.startswith("export"):
            variables |= dict(word.split("=") for word in shlex.split(code)[1:])
    return words, variables
