"""Downloading a UD release from LINDAT, through the DSpace 7 REST API, into `ud/`."""

import re
from uuid import UUID

from pydantic import AliasPath, BaseModel, Field

from udgraft.data.archives import extract_tgz
from udgraft.data.directory import UP_TO_DATE, DataDirectory, has_contents
from udgraft.data.request import DEFAULT_RELEASE, FetchRequest
from udgraft.errors import InputError
from udgraft.io.http import MEGABYTE, InvalidDownloadError, RemoteFile, download_file, get_json
from udgraft.io.logging import logger
from udgraft.io.manifest import ManifestEntry, describe_download

UD_COMPONENT = "ud"

# From https://universaldependencies.org/download.html
HANDLES_BY_RELEASE = {
    "2.3": "11234/1-2895",
    "2.4": "11234/1-2988",
    "2.5": "11234/1-3105",
    "2.6": "11234/1-3226",
    "2.7": "11234/1-3424",
    "2.8": "11234/1-3687",
    "2.9": "11234/1-4611",
    "2.10": "11234/1-4758",
    "2.11": "11234/1-4923",
    "2.12": "11234/1-5150",
    "2.13": "11234/1-5287",
    "2.14": "11234/1-5502",
    "2.15": "11234/1-5787",
    "2.16": "11234/1-5901",
    "2.17": "11234/1-6036",
    "2.18": "11234/1-6149",
    "2.19": "11234/1-6316",
}

_HANDLE_PATTERN = re.compile(r"(?:https?://hdl\.handle\.net/)?(11234/[\w-]+)", re.ASCII)
_ARCHIVE_NAME_PATTERN = re.compile(r"ud-treebanks-v[\d.]+\.(tgz|tar\.gz)")


class _DSpaceObject(BaseModel):
    uuid: UUID
    name: str | None = None


class _BundlesResponse(BaseModel):
    bundles: list[_DSpaceObject] = Field(validation_alias=AliasPath("_embedded", "bundles"))


class _Bitstream(_DSpaceObject):
    size: int = Field(validation_alias="sizeBytes")
    algorithm: str | None = Field(None, validation_alias=AliasPath("checkSum", "checkSumAlgorithm"))
    checksum: str | None = Field(None, validation_alias=AliasPath("checkSum", "value"))


class _BitstreamsResponse(BaseModel):
    files: list[_Bitstream] = Field(validation_alias=AliasPath("_embedded", "bitstreams"))


def fetch_ud(request: FetchRequest, directory: DataDirectory) -> str:
    """Install `request.release` unless `directory` has treebanks, and return a status summary."""
    old_entry = directory.entries.get(UD_COMPONENT)
    old_handle = old_entry.settings["handle"] if old_entry else None
    handle = resolve_handle(request.release or old_handle or DEFAULT_RELEASE)
    release = _format_release(handle)
    if has_contents(directory.path / UD_COMPONENT):
        contents = _format_release(old_handle) if old_handle else "user-provided treebanks"
        if request.release and handle != old_handle:
            message = f"contains {contents}; use another --data directory for {release}"
            raise InputError(message, request.data_directory / UD_COMPONENT)
        return f"{UP_TO_DATE} ({contents})" if old_handle else f"kept {contents}"

    remote = _find_archive(request.lindat_url, handle)
    archive = download_file(remote, directory.create_download_directory(UD_COMPONENT))
    logger.info("Extracting %s", release)
    with directory.create_staging_directory(UD_COMPONENT) as staging_directory:
        extract_tgz(archive, staging_directory, remote.url)
        treebanks = [path for path in staging_directory.glob("*/UD_*") if path.is_dir()]
        if (root_count := len({path.parent for path in treebanks})) != 1:
            message = f"contains {root_count} directories of UD_* treebanks, expected 1"
            raise InvalidDownloadError(message, remote.url)
        sources = [describe_download(remote.url, archive)]
        entry = ManifestEntry(settings={"handle": handle}, sources=sources)
        directory.install_component(UD_COMPONENT, entry, {UD_COMPONENT: treebanks[0].parent})
    return f"{release}, {len(treebanks)} treebanks"


def resolve_handle(release: str) -> str:
    """Return the LINDAT handle of `release`, which is a version number or already a handle."""
    if match := _HANDLE_PATTERN.fullmatch(release):
        return match[1]
    if handle := HANDLES_BY_RELEASE.get(release.removeprefix("v")):
        return handle
    first, *_, last = HANDLES_BY_RELEASE
    hint = f"use {first} to {last}, or give its handle, as in {HANDLES_BY_RELEASE[last]}"
    raise InputError(f"UD {release} is not a known release; {hint}", "--ud")


def _format_release(handle: str) -> str:
    releases_by_handle = {value: key for key, value in HANDLES_BY_RELEASE.items()}
    return f"UD {releases_by_handle.get(handle, handle)}"


def _find_archive(api_url: str, handle: str) -> RemoteFile:
    # Links in the responses would bypass a mirror, so every URL is built from `api_url`.
    api_url = api_url.rstrip("/")
    item = get_json(f"{api_url}/pid/find?id=hdl:{handle}", _DSpaceObject)
    for bundle in get_json(f"{api_url}/core/items/{item.uuid}/bundles", _BundlesResponse).bundles:
        if bundle.name != "ORIGINAL":
            continue
        bitstreams_url = f"{api_url}/core/bundles/{bundle.uuid}/bitstreams"
        for file in get_json(bitstreams_url, _BitstreamsResponse).files:
            if _ARCHIVE_NAME_PATTERN.fullmatch(file.name or ""):
                return RemoteFile(
                    url=f"{api_url}/core/bitstreams/{file.uuid}/content",
                    display_name=f"{file.name} ({file.size / MEGABYTE:,.0f} MB)",
                    md5=file.checksum if file.algorithm == "MD5" else None,
                )
    raise InputError(f"LINDAT item {handle} contains no ud-treebanks archive", "--ud")
