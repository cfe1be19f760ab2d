"""Brings one file over HTTP from a server that may be slow, and may break off at any byte."""

import contextlib
import http
import re
import threading
from pathlib import Path

import requests
import tenacity
import tqdm
import urllib3

# In a row, without one new byte. The pause between them doubles each time.
ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 1.0

BROKEN = (requests.RequestException, urllib3.exceptions.HTTPError)


def complete(partial: Path, url: str, timeout: tuple[float, float]) -> None:
    """Appends the rest of `url` to a file, and connects again for as long as that brings more.

    Args:
        partial: The start of the content, if it exists. Whatever arrives stays in it.
        url: Where the content is. Redirects are followed.
        timeout: The seconds that connecting may take, and that the server may be silent.

    Raises:
        Exception: One of `BROKEN`, if the server refuses, or `ATTEMPTS` in a row bring nothing.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        reraise=True,
    )
    with tqdm.tqdm(desc=url.rpartition("/")[2], unit="B", unit_scale=True) as progress:
        while not retrying(_extend, partial, url, timeout, progress):
            pass


def answers(url: str, seconds: float) -> bool:
    """Whether the server gives some answer within this time."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(*BROKEN), requests.Session() as session:
            after_resets = urllib3.Retry(ATTEMPTS, connect=0, respect_retry_after_header=False)
            session.mount(url, requests.adapters.HTTPAdapter(max_retries=after_resets))
            session.head(url, timeout=seconds).close()
            answered.set()

    # A thread, because no time-out covers the look-up of the host's name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answered.is_set()


def _extend(partial: Path, url: str, timeout: tuple[float, float], progress: tqdm.tqdm) -> bool:
    """Makes one request for more of a file. Returns true at its end, and false if cut short."""
    size = partial.stat().st_size if partial.exists() else 0
    # A range counts the bytes as they are sent, so they must not be compressed on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={size}-"} if size else {})
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if size and response.status_code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True
        response.raise_for_status()
        start, total = _span(response)
        progress.total = total
        progress.update(start - progress.n)
        partial.touch()
        # Never cut short, so that a server which ignores the range and then breaks costs nothing.
        with partial.open("r+b") as file:
            file.seek(start)
            try:
                while chunk := response.raw.read1(1 << 16):
                    progress.update(len(chunk))
                    file.write(chunk)
            except BROKEN:
                if file.tell() <= size:
                    raise
                return False
            # Without a length, only a request that brings nothing more shows the end.
            return file.tell() == total or file.tell() <= size


def _span(response: requests.Response) -> tuple[int, int | None]:
    """Where a response's body starts in the content, and the content's length if it is given."""
    if part := re.fullmatch(
        r"bytes (\d+)-\d+/(\d+)?\*?", response.headers.get("Content-Range", "")
    ):
        return int(part[1]), int(part[2]) if part[2] else None
    return 0, response.raw.length_remaining


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, BROKEN)
