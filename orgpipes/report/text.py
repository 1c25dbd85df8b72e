"""Keeps names from the database and the broker from acting as anything but text."""

import re


def printable(text: str) -> str:
    """For a terminal or a log: control characters, line breaks included, are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def markdown(text: str) -> str:
    """For a paragraph or a table cell. The joiners stop GitHub from making mentions and links."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))
    return re.sub(r"@|:(?=//)|(?<=www)(?=\.)", r"\g<0>&#8288;", escaped)


def mermaid(text: str) -> str:
    """For a quoted label."""
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", printable(text))
