"""Tells the encoding of text that does not declare one."""

from collections.abc import Sequence

UTF8 = "utf-8"

# With more candidates, such as Windows-1250, short Western texts are taken for one of those.
_UNICODE = ("ascii", UTF8, "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
OF_FILES: Sequence[str] = ("cp1252", *_UNICODE, "cp1251", "cp932", "gb18030", "big5hkscs", "cp949")
OF_ZIP_NAMES: Sequence[str] = ("cp437", "ascii", UTF8, "gb18030", "cp949")


def encoding_of(content: bytes, candidates: Sequence[str] = OF_FILES) -> str:
    """Returns the likeliest of the candidates, of which the first is the usual legacy one.

    >>> encoding_of("héron".encode()), encoding_of("héron cendré".encode("cp1252"))
    ('utf-8', 'cp1252')
    """
    import chardet

    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=candidates,
        no_match_encoding=candidates[0],
        compat_names=False,
    )
    return found["encoding"] or UTF8  # Control characters make it answer "no text".


def is_utf8(encoding: str) -> bool:
    """Returns whether an encoding is UTF-8, with or without a byte order mark, or part of it."""
    return encoding in ("ascii", UTF8, "utf-8-sig")


def is_undecodable(text: str) -> bool:
    """Returns whether text carries bytes that were not UTF-8, as Python's file names may."""
    return any("\udc80" <= character <= "\udcff" for character in text)
