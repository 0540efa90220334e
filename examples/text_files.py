"""Reads the text that the examples on language take."""

import json
from pathlib import Path


def lines_of(path: str) -> list[str]:
    """Those that are not empty. The file may be in UTF-8 or UTF-16."""
    content = Path(path).read_bytes()
    text = content.decode(json.detect_encoding(content))
    if not (lines := [*filter(None, map(str.strip, text.splitlines()))]):
        raise ValueError("it has no text")
    return lines
