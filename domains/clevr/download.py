"""Fetches the published CLEVR v1.0."""

import errno
import http.client
import shutil
import socket
import tempfile
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from torchvision.datasets.utils import download_url, extract_archive

from cbns.executors.errors import InputError

URL = "https://dl.fbaipublicfiles.com/clevr/CLEVR_v1.0.zip"
MD5 = "b11922020e72d0cd9154779b2d3d07d2"
NAME = "CLEVR_v1.0"
ARCHIVE_GB, UNPACKED_GB = 19, 21  # rounded up
TIMEOUT_SECONDS = 60  # of silence


def download_clevr(parent: Path) -> Path:
    """The data's folder appears only when it is whole. A verified archive outlives an interruption."""
    folder, archive = parent / NAME, parent / f"{NAME}.zip"
    parent.mkdir(parents=True, exist_ok=True)
    needed = (ARCHIVE_GB + UNPACKED_GB) * 10**9 - (archive.stat().st_size if archive.exists() else 0)
    if (free := shutil.disk_usage(parent).free) < needed:
        raise InputError(f"{parent}: CLEVR needs {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are free")
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision takes none
    try:
        download_url(URL, parent, archive.name, MD5)
    except RuntimeError:
        archive.unlink(missing_ok=True)
        raise InputError(f"{URL}: the download does not have CLEVR's checksum; try again") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise InputError(f"{archive}: the download failed ({error})") from None
        raise InputError(f"{URL}: {_failure(error)}") from None
    finally:
        socket.setdefaulttimeout(usual_timeout)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".unpacking-") as scratch:
        extract_archive(archive, scratch)
        (Path(scratch) / NAME).rename(folder)
    archive.unlink()
    return folder


def _failure(error: Exception) -> str:
    address, cause = urlsplit(URL), " ".join(str(getattr(error, "reason", error)).split())
    if address.scheme not in urllib.request.getproxies() or urllib.request.proxy_bypass(address.netloc):
        return f"the download failed ({cause})"
    if isinstance(error, ValueError | http.client.InvalidURL):  # these quote it, with any password
        cause = "its address is malformed"
    return f"the download through the proxy in {address.scheme}_proxy failed ({cause})"
