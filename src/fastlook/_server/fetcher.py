"""Fetch a client's image URL without letting the client reach the server's own network."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from fastlook._errors import InputError, LimitError

Address = IPv4Address | IPv6Address
Resolver = Callable[[str], Awaitable[Sequence[Address]]]

_MAX_REDIRECTS = 5
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not the internet, though some versions of Python call them global. The last is Azure's host agent.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("192.88.99.0/24"), ip_network("168.63.129.16/32"))


def is_public(address: Address) -> bool:
    """Whether an address is on the open internet. IPv4 wrapped in IPv6 is judged as IPv4."""
    if isinstance(address, IPv4Address):
        special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
        return address.is_global and not special
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if wrapped := address.ipv4_mapped or address.sixtofour:
        return is_public(wrapped)
    return address.is_global and address in _GLOBAL_UNICAST


async def resolve_name(host: str) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(entry[4][0]) for entry in found]


class ImageFetcher:
    """Checks each hop's addresses, then connects to those very addresses, so a name cannot change between."""

    def __init__(
        self,
        *,
        resolve: Resolver = resolve_name,
        allows: Callable[[Address], bool] = is_public,
        timeout_s: float = 20,
    ) -> None:
        self.timeout_s = timeout_s
        self._resolve = resolve
        self._allows = allows
        self._tls = httpx.create_ssl_context()

    async def fetch(self, url: str, max_bytes: int) -> bytes:
        try:
            async with asyncio.timeout(self.timeout_s):
                return await self._follow(httpx.URL(url), max_bytes)
        except InputError:
            raise
        except TimeoutError:
            raise InputError(f"The image URL took more than {self.timeout_s:g} s to fetch.") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = str(error) or type(error).__name__
            raise InputError(f"The image URL cannot be fetched: {cause}") from None

    async def _follow(self, url: httpx.URL, max_bytes: int) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            addresses = await self._checked_addresses(url)
            # A bare transport for each hop: no proxy from the environment, no cookies, no shared connection.
            async with (
                httpx.AsyncHTTPTransport(verify=self._tls) as transport,
                aclosing(await _get(transport, url, addresses)) as response,
            ):
                if not response.has_redirect_location:
                    return await _read(response, max_bytes)
                url = url.join(response.headers["location"])
        raise InputError(f"The image URL redirects more than {_MAX_REDIRECTS} times.")

    async def _checked_addresses(self, url: httpx.URL) -> Sequence[Address]:
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise InputError("The image URL, and each redirect, must be a whole http or https URL.")
        addresses = await self._resolve(url.raw_host.decode("ascii"))
        if not addresses or not all(map(self._allows, addresses)):
            raise InputError(
                f"The image URL leads to {url.host!r}, which is not a public address. "
                "Send the image as a data URL."
            )
        return addresses


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: Sequence[Address]
) -> httpx.Response:
    headers = {
        "Host": url.netloc.decode("ascii"),
        "User-Agent": "fastlook",
        "Accept": "image/*, */*;q=0.5",
        "Accept-Encoding": "identity",  # a compressed body could grow past the cap
    }
    extensions = {"sni_hostname": url.raw_host.decode("ascii"), "timeout": {"connect": 5}}
    *first, last = (
        httpx.Request("GET", url.copy_with(host=str(address)), headers=headers, extensions=extensions)
        for address in addresses
    )
    for request in first:
        try:
            return await transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await transport.handle_async_request(last)


async def _read(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise InputError(f"The image URL answered with status {response.status_code}.")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise LimitError(f"The image URL brings more than the {max_bytes:,} bytes that are allowed.")
    return bytes(data)
