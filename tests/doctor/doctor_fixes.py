"""Following a printed fix to the letter, as a user would."""

import re
import shlex
import textwrap

_EDIT = re.compile(r"(Before|After|Replace|In) (.+?):(\d+)(?:-(\d+))?(?:, add| with|, replace `(.*)` with):")


def alternatives(fix):
    """Split a fix at each "Or", and keep the parts that have something to paste."""
    return [part for part in re.split(r"\n(?=Or\b)", fix) if "\n    " in part]


def steps(fix):
    """Each sentence that has lines to paste, with those lines."""
    return [
        (sentence, textwrap.dedent(code))
        for sentence, code in re.findall(r"^(\S.*)\n((?:    .*\n)+)", fix + "\n", re.M)
    ]


def edited(text, fix):
    """The text of a script after the changes that a fix gives."""
    lines = text.splitlines(keepends=True)
    before, after = [""] * len(lines), [""] * len(lines)
    for sentence, code in steps(fix):
        if edit := _EDIT.fullmatch(sentence):
            first, last = int(edit[3]) - 1, int(edit[4] or edit[3])
            indented = textwrap.indent(code, re.match(" *", text.splitlines()[first])[0])
            if edit[1] == "Before":
                before[first] += indented
            elif edit[1] == "After":
                after[last - 1] += indented
            else:
                old = "".join(lines[first:last])
                assert edit[1] == "Replace" or edit[5] in old
                new = indented if edit[1] == "Replace" else old.replace(edit[5], code.strip(), 1)
                lines[first:last] = [new] + [""] * (last - first - 1)
        elif "change the import" in sentence or "top of the script" in sentence:
            after[max(i for i, line in enumerate(lines) if line.startswith(("import ", "from ")))] += code
        else:
            assert code.startswith(("flatload run", "export")), f"This step says nowhere to paste: {sentence}"
    return "".join(map("".join, zip(before, lines, after, strict=True)))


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
