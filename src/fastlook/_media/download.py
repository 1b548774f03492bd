"""Images at http and https URLs."""

import time

import httpx

from fastlook._errors import InputError
from fastlook._limits import Limits, check_bytes

_SILENT_SECONDS = 15.0
_TOTAL_SECONDS = 60.0
_MAX_REDIRECTS = 10
# Some hosts refuse a library's default agent. Compression would gain nothing and hide the true size.
_HEADERS = {"User-Agent": "fastlook", "Accept-Encoding": "identity"}


def download(url: str, label: str, limits: Limits) -> bytes:
    try:
        with httpx.Client(headers=_HEADERS, timeout=_SILENT_SECONDS) as client:
            return _follow(client, url, label, limits)
    except InputError:
        raise
    except httpx.TimeoutException as error:
        raise _failed(label, "the server took too long") from error
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        raise _failed(label, repr(str(error))) from error


def _follow(client: httpx.Client, url: str, label: str, limits: Limits) -> bytes:
    """Redirects are followed here because httpx would read their bodies with no bound."""
    deadline = time.monotonic() + _TOTAL_SECONDS
    request = client.build_request("GET", url)
    for _ in range(_MAX_REDIRECTS + 1):
        _check_time(deadline)
        response = client.send(request, stream=True)
        try:
            if response.next_request is None:
                return _read_body(response, deadline, label, limits)
            request = response.next_request
        finally:
            response.close()
    raise _failed(label, "it redirects too many times")


def _read_body(response: httpx.Response, deadline: float, label: str, limits: Limits) -> bytes:
    if not response.is_success:
        raise _failed(label, f"the server answered {response.status_code}")
    check_bytes(int(response.headers.get("Content-Length", 0)), label, limits)
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        check_bytes(len(body), label, limits)
        _check_time(deadline)
    return bytes(body)


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise httpx.ReadTimeout("out of time")


def _failed(label: str, cause: str) -> InputError:
    return InputError(f"{label} could not be downloaded: {cause}.", "images")
