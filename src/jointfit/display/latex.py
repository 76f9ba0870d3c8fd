"""Text for LaTeX, and the preamble that its letters need."""

import re
import unicodedata

from pylatexenc.latexencode import unicode_to_latex

_CYRILLIC = re.compile("[\u0400-\u04ff]")
# The commands for these letters and marks are not in LaTeX's default font encoding.
_IN_T1 = re.compile(r"\\(k|DH|dh|DJ|dj|NG|ng|TH|th|guil[a-z]+|quote[a-z]+base)(?![a-zA-Z])")


def escaped(text: str) -> str:
    """Cyrillic stays as it is, since every engine reads that, and only one reads its commands."""

    def letter_of(letter: str) -> str:
        if letter == "|":  # which the default fonts print as a dash
            return r"\textbar{}"
        if _CYRILLIC.match(letter):
            return letter
        return str(unicode_to_latex(letter, unknown_char_warning=False))

    return "".join(map(letter_of, unicodedata.normalize("NFC", text)))


def with_needs(source: str) -> str:
    """Led by a comment with the preamble, if booktabs is not enough. A table cannot load fonts."""
    has_cyrillic, needs_t1 = bool(_CYRILLIC.search(source)), bool(_IN_T1.search(source))
    has_other_script = not _CYRILLIC.sub("", source).isascii()
    if has_other_script or (has_cyrillic and needs_t1):
        needs = (
            r"XeLaTeX or LuaLaTeX, with \usepackage{booktabs,fontspec} and a \setmainfont that "
            "has its letters"
        )
    elif has_cyrillic or needs_t1:
        needs = r"\usepackage{booktabs} \usepackage[%s]{fontenc}" % (
            "T2A" if has_cyrillic else "T1"
        )
    else:
        return source
    return f"% This table needs {needs}\n{source}"
