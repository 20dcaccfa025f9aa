"""Cutting text into sentences, by rules that need no model."""

import re

_CLOSERS = "\"'”’»)\\]」』）】》"
_END = re.compile(
    rf"(?P<stop>[.!?।؟])(?P<closers>[{_CLOSERS}]*)(?P<gap>[ \t\n]+)"
    # Chinese and Japanese leave no space. An emoji stays with the sentence that it follows.
    rf"|[。！？][”’）】》]*(?P<wide_gap>[ \t\n\u3000]*)(?=[\w“‘「『（【《])"
    # In 「…。」と言った, the sentence goes on after the quotation.
    rf"|[。！？][」』]+(?P<quote_gap>[ \t\n\u3000]*)(?![とっ])(?=[\w“‘「『（【《])"
)
# Only those that seldom end a sentence, which "etc." and "Inc." often do.
_ABBREVIATION = re.compile(
    r"(?<![\w.])(Mrs?|Ms|Dr|Prof|St|Mt|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|Rev|Fig|Eq|Vol"
    r"|vs|cf|[eE]\.g|[iI]\.e)\Z"
)
_INITIAL = re.compile(r"(?<![^\s.(])[A-HJ-Z]\Z")  # "I" is a word too
_LONGEST_ABBREVIATION = 4


def split_sentences(text: str, keep_newlines: bool = False) -> list[str]:
    """The whitespace between two sentences is dropped, or kept up to its last LF."""
    sentences, start = [], 0
    for end in _END.finditer(text):
        if end["stop"] and _goes_on(text, end):
            continue
        gap = end["gap"] or end["wide_gap"] or end["quote_gap"] or ""
        kept = gap.rfind("\n") + 1 if keep_newlines else 0
        sentences.append(text[start : end.end() - len(gap) + kept])
        start = end.end()
    return [*sentences, text[start:]]


def _goes_on(text: str, end: re.Match[str]) -> bool:
    line_breaks = end["gap"].count("\n")
    if line_breaks > 1:
        return False
    if end["closers"]:  # as in: "Stop!" she said.
        return text[end.end() : end.end() + 1].islower()
    before = max(end.start() - _LONGEST_ABBREVIATION, 0), end.start()
    is_initial = not line_breaks and _INITIAL.search(text, *before)
    return end["stop"] == "." and bool(is_initial or _ABBREVIATION.search(text, *before))
