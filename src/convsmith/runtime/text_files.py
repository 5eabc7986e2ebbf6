"""Text files as editors and spreadsheets save them."""

import codecs

_MARKS = (("utf-32", codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), ("utf-16", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decoded(content: bytes) -> str:
    """UTF-8, unless a byte-order mark says otherwise. A byte that fits neither becomes a replacement character."""
    encoding = next((name for name, *marks in _MARKS if content.startswith(tuple(marks))), "utf-8-sig")
    return content.decode(encoding, errors="replace")
