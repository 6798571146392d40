import hashlib
import shutil
import socket
import threading
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from torchvision.datasets import CLEVRClassification

import cbns
from cbns.cli import main
from cbns.domains.clevr import download


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def served(clevr_original, tmp_path, monkeypatch):
    """A small archive in CLEVR's layout, on loopback."""
    shutil.copytree(clevr_original, tmp_path / download.NAME)
    archive = Path(shutil.make_archive(tmp_path / "served" / download.NAME, "zip", tmp_path, download.NAME))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=archive.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TQDM_DISABLE", "1")
        monkeypatch.setattr(download, "URL", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        monkeypatch.setattr(download, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
        monkeypatch.setattr(download, "ARCHIVE_GB", 0)
        monkeypatch.setattr(download, "UNPACKED_GB", 0)
        yield archive
        server.shutdown()


def test_the_source_is_torchvisions():
    assert (download.URL, download.MD5) == (CLEVRClassification._URL, CLEVRClassification._MD5)


def test_a_download_opens_as_data_and_is_not_repeated(served, tmp_path, capsys, refusal):
    out = tmp_path / "data"
    assert main(["download", "clevr", "--out", str(out)]) == 0
    assert capsys.readouterr().err.startswith("CLEVR is about")
    assert [path.name for path in out.iterdir()] == [download.NAME]
    assert len(cbns.load(out / download.NAME)["val"]) == 12
    assert "there already" in refusal("download", "clevr", "--out", out)


def test_a_verified_archive_is_not_fetched_again(served, tmp_path):
    (tmp_path / "data").mkdir()
    served.rename(tmp_path / "data" / served.name)
    assert len(cbns.load(download.download_clevr(tmp_path / "data"))["val"]) == 12


@pytest.mark.parametrize("cause", ["checksum", "File not found", "GB are free"])
def test_a_failed_download_says_why_and_leaves_no_data(served, tmp_path, monkeypatch, cause):
    {
        "checksum": lambda: served.write_bytes(served.read_bytes()[:-1]),
        "File not found": served.unlink,
        "GB are free": lambda: monkeypatch.setattr(download, "UNPACKED_GB", 10**9),
    }[cause]()
    with pytest.raises(cbns.InputError, match=cause):
        download.download_clevr(tmp_path / "data")
    assert not any((tmp_path / "data").iterdir())


@pytest.mark.parametrize(
    ("reply", "address", "cause"),
    [
        (b"HTTP/1.1 407 Log in\r\n\r\n", "http://{}", "407 Log in"),
        (b"not\r\nHTTP\r\n", "http://{}", "not"),
        (None, "http://{}", "timed out"),
        (None, "http:/me:secret@{}", "its address is malformed"),
    ],
)
def test_a_failing_proxy_gives_one_line(served, tmp_path, monkeypatch, capsys, reply, address, cause):
    def answer():
        with proxy.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        if reply:
            threading.Thread(target=answer, daemon=True).start()
        else:
            monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
        monkeypatch.setenv("https_proxy", address.format(f"127.0.0.1:{proxy.getsockname()[1]}"))
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(download, "URL", download.URL.replace("http:", "https:"))
        monkeypatch.setattr(urllib.request, "_opener", None)  # it remembers the proxies
        assert main(["download", "clevr", "--out", str(tmp_path / "data")]) == 2
    _, line = capsys.readouterr().err.splitlines()
    assert "through the proxy in https_proxy failed" in line and cause in line and "secret" not in line
    assert socket.getdefaulttimeout() is None
