"""The images that an agent's request may name. By default that is only those which it carries itself."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import requests
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from rollout.common.image_files import MOST_BYTES
from rollout.errors import ConfigError, InputError, one_line
from rollout.prompts.images import from_data_url, read_file

IMAGE_PARTS = ("image_url", "input_image")
_FETCH_S = 20.0
_PORTS = {"http": 80, "https": 443}


class ImageAccess:
    """Which image URLs the gateway may read.

    `hosts` are names, each with its port unless that is the usual one. `folder` is where `file://` URLs may lead.
    """

    def __init__(self, hosts: Sequence[str] = (), folder: str | os.PathLike[str] | None = None) -> None:
        self._hosts = {host.strip().lower() for host in ([hosts] if isinstance(hosts, str) else hosts)}
        for host in self._hosts:
            if not host or {*"/*@, "} & {*host}:
                raise ConfigError(
                    f"each of image_hosts is one host's name, or a name and a port, not {host!r}"
                )
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        if self._folder and (folder == "" or not self._folder.is_dir()):
            raise ConfigError(f"image_folder {folder!r} is no folder")

    def read(self, part: Mapping[str, Any]) -> bytes:
        """The file of an image part, in any API's form."""
        inner = given if isinstance(given := part.get("image_url"), Mapping) else part
        url = inner.get("url", given)
        if inner.get("detail") == "low":
            raise InputError("`detail` cannot be 'low', since the model's processor sets the size")
        if not isinstance(url, str):
            raise InputError("it has no `image_url`, and the gateway stores no files")
        if url.startswith("data:"):
            return from_data_url(url)
        if url.startswith("file://"):
            return self._read_file(unquote(url.removeprefix("file://")))
        return self._fetch(url)

    def _read_file(self, name: str) -> bytes:
        if self._folder is None:
            raise InputError("the gateway reads no file unless it is given an image_folder: send a data URL")
        if "\0" in name or not (path := Path(os.path.realpath(self._folder / name))).is_relative_to(
            self._folder
        ):
            raise InputError("its path leads out of the gateway's image_folder")
        return read_file(path)

    def _fetch(self, url: str) -> bytes:
        try:
            request = requests.Request("GET", url).prepare()
            place = parse_url(request.url or "")  # the host that would really be called
        except ValueError:
            raise InputError("its URL is no data, http, https or file URL") from None
        usual = _PORTS.get(place.scheme or "")
        names = {f"{place.host}:{place.port or usual}", place.host if place.port in (None, usual) else None}
        if usual is None or not names & self._hosts:
            raise InputError(
                "the gateway fetches no URL unless its host is among image_hosts: send a data URL"
            )
        data, deadline = bytearray(), time.monotonic() + _FETCH_S
        try:
            with requests.get(place.url, timeout=_FETCH_S, stream=True, allow_redirects=False) as reply:
                if reply.status_code != 200:
                    raise InputError(
                        f"its host answered {reply.status_code}, and the gateway follows no redirect"
                    )
                while len(data) <= MOST_BYTES and (piece := reply.raw.read1(1 << 20, decode_content=True)):
                    if time.monotonic() > deadline:
                        raise InputError(f"its host took more than {_FETCH_S:g} s")
                    data += piece
        except (requests.RequestException, HTTPError) as error:
            raise InputError(f"it cannot be fetched: {one_line(error):.200}") from None
        return bytes(data)
