"""Findings for people, summarised by code, and for machines, in full."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from orgpipes.checks.finding import Finding, Level
from orgpipes.terminal import labelled
from orgpipes.text import markdown, printable, some, with_stack

SHOWN = 5  # of each code
_LEVELS: tuple[Level, ...] = ("stop", "error", "warning", "note")


def about(findings: Sequence[Finding], orgs: Collection[int]) -> list[Finding]:
    """Keep these orgs' findings, and those about no org, which concern them too."""
    return [finding for finding in findings if finding.org is None or finding.org in orgs]


def lines(findings: Sequence[Finding]) -> Iterator[tuple[Level, str]]:
    """The findings must be grouped by code."""
    for code, group in groupby(findings, lambda finding: finding.code):
        same = list(group)
        for finding in same[:SHOWN]:
            yield finding.level, finding.sentence
        if rest := same[SHOWN:]:
            others = some((finding.object for finding in rest), 3)
            yield rest[0].level, printable(f"[{code}] and {len(rest):,} more like it: {others}.")


def coloured_lines(findings: Sequence[Finding]) -> list[str]:
    return [labelled(level, line) for level, line in lines(findings)]


def as_text(findings: Sequence[Finding]) -> str:
    """On a terminal, each level has its colour."""
    return "\n".join([*coloured_lines(findings), tally(findings)])


def as_markdown(findings: Sequence[Finding]) -> str:
    items = (f"- **{level}** {markdown(line)}" for level, line in lines(findings))
    return "\n".join([tally(findings), "", *items]).rstrip()


def as_json(findings: Sequence[Finding], orgs: int) -> str:
    counts = Counter(finding.level for finding in findings)
    report = {
        "ok": all_clear(findings),
        "orgs": orgs,
        "counts": {level: counts[level] for level in _LEVELS},
        "findings": [as_dict(finding) for finding in findings],
    }
    return json.dumps(report, indent=2)


def as_dict(finding: Finding) -> dict[str, object]:
    described = {key: getattr(finding, key) for key in ("level", "code", "object", "fact")}
    return described | {"remedy": with_stack(finding.remedy), "org": finding.org}


def all_clear(findings: Sequence[Finding]) -> bool:
    return all(finding.level == "note" for finding in findings)


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.level for finding in findings)
    listed = ", ".join(f"{level} {counts[level]:,}" for level in _LEVELS if counts[level])
    return f"Findings: {listed or 'none'}."
