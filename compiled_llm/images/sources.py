"""Gets an image's bytes from where a request points, if that is allowed."""

import base64
import binascii
import http.client
import io
import os
import stat
import time
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from compiled_llm.requests.inputs import RequestError
from model_executor.config import ModelConfig

MAX_IMAGE_BYTES = 64 * 2**20
# For an answer, and for the whole download.
_SILENT_SECONDS, _DOWNLOAD_SECONDS = 5, 30


def read_source(source: str | os.PathLike[str], config: ModelConfig) -> bytes:
    """A string may come from a client, and is a URL. A path object can only be the program's own."""
    if not isinstance(source, str):
        return _read_file(Path(source), os.fspath(source))
    scheme = source[:8].partition(":")[0].lower()
    if scheme == "data":
        return _read_data(source)
    if scheme in ("http", "https"):
        return _download(source, config.allowed_media_domains)
    if scheme == "file":
        return _read_file(_allowed_path(source, config.allowed_local_media_path), source)
    raise RequestError(
        f"its URL must begin with data:, http:, https: or file:; got {source!r:.80}. In Python, give a file "
        "as a pathlib.Path"
    )


def _read_data(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise RequestError("a data URL must have the form data:image/png;base64,...")
    # Encoders break lines, leave the padding out, or use the alphabet for URLs.
    payload = "".join(urllib.parse.unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise RequestError(f"its data is not base64 ({error})") from None


def _allowed_path(url: str, folder: str | None) -> Path:
    if not folder:
        raise RequestError("no local file is read unless --allowed-local-media-path names its folder")
    try:
        parts = urllib.parse.urlsplit(url)
        path = Path(os.path.realpath(urllib.request.url2pathname(parts.path)))
    except ValueError as error:
        raise RequestError(f"{url!r:.200} is not a valid URL ({error})") from None
    # After a loop of links, realpath follows no more of them.
    is_within = path.is_relative_to(os.path.realpath(folder)) and os.path.realpath(path) == str(path)
    # The message is the same whether or not there is such a file.
    if parts.netloc not in ("", "localhost") or not is_within:
        raise RequestError(f"{url!r:.200} is not within the folder of --allowed-local-media-path")
    return path


def _read_file(path: Path, shown: str) -> bytes:
    try:
        # Opening a pipe would otherwise wait for its writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise RequestError(f"{shown!r:.200} is not a regular file")
            return _within_limit(file.read(MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise RequestError(f"cannot read {shown!r:.200}: {error.strerror}") from None


def _within_limit(data: bytes | bytearray) -> bytes:
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"its file is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    return bytes(data)


class _Gate(urllib.request.BaseHandler):
    """Sees each request before it is sent, that of a redirect too."""

    def __init__(self, domains: list[str], deadline: float) -> None:
        self._domains, self._deadline = domains, deadline

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        # The host as it will be connected to. One with a user's name is read in more than one way.
        host = urllib.parse.urlsplit(f"//{request.host}").hostname
        is_plain = not any(mark in request.host for mark in "@/\\?#")
        if not (is_plain and (host in self._domains or "*" in self._domains)):
            raise RequestError(f"{request.host!r:.200} is not among the hosts of --allowed-media-domains")
        _require_time_left(self._deadline)
        return request

    https_request = http_request


class _TimedStream(io.RawIOBase):
    def __init__(self, stream: Any, deadline: float) -> None:
        self._stream, self._deadline = stream, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        _require_time_left(self._deadline)
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Connections(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Checks the deadline at each read of a socket, since headers and chunks' sizes can trickle in too."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        def connection(*arguments: Any, **named: Any) -> Any:
            made = http_class(*arguments, **named)
            made.response_class = self._response
            return made

        return super().do_open(connection, req, **options)

    def _response(self, *arguments: Any, **named: Any) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(*arguments, **named)
        response.fp = io.BufferedReader(_TimedStream(response.fp.detach(), self._deadline))
        return response


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any, **named: Any) -> Any:
        _, response, *_ = arguments
        response.close()  # or its body would be read, however long
        return super().redirect_request(*arguments, **named)


def _download(url: str, domains: list[str]) -> bytes:
    if not domains:
        raise RequestError("no URL is fetched unless --allowed-media-domains names its host; send a data URL")
    deadline, opener = time.monotonic() + _DOWNLOAD_SECONDS, urllib.request.OpenerDirector()
    opener.addheaders = [("User-Agent", "compiled-llm")]
    for handler in (
        _Gate(domains, deadline),
        _Redirects(),
        urllib.request.ProxyHandler({k: v for k, v in urllib.request.getproxies().items() if "http" in k}),
        _Connections(deadline),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    data = bytearray()
    try:
        with opener.open(
            urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=_SILENT_SECONDS
        ) as reply:
            while len(data) <= MAX_IMAGE_BYTES and (part := reply.read1(2**20)):
                data += part
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequestError(f"cannot fetch {url!r:.200}: {error!s:.200}") from None
    return _within_limit(data)


def _require_time_left(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(f"it takes longer than {_DOWNLOAD_SECONDS} s")
