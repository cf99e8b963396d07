"""Against a server of the test's own, on loopback."""

import contextlib
import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from autoseg.datasets import decathlon
from tests.helpers import ok, refused, write

TASK = "Task04_Hippocampus"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        start = int(wanted[6:-1]) if wanted and server.ranges else 0
        server.starts.append(start)
        if self.path != f"/{server.task}.tar" or start >= len(server.content):
            return self.send_error(416 if start else 404)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.content) - start)
        self.end_headers()
        self.wfile.write(server.content[start : server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(dataset, monkeypatch):
    with serving(dataset, monkeypatch, TASK) as server:
        yield server


@contextlib.contextmanager
def serving(dataset, monkeypatch, task):
    def serve(*extras):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
            archive.add(dataset, task)
            for extra in extras:
                archive.addfile(extra)
        server.content = file.getvalue()
        monkeypatch.setitem(decathlon.TASKS, task, hashlib.md5(server.content).hexdigest())

    write(dataset / "dataset.json", {})
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.serve, server.starts, server.cut, server.ranges = serve, [], None, True
        server.command = ("download", "hippocampus", "--mirror", f"http://127.0.0.1:{server.server_port}")
        server.task = task
        serve()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_breaks_off_resumes(server, ranges):
    assert f"autoseg download {TASK}" in refused("plan", TASK)
    server.cut, server.ranges = 30_000, ranges
    assert "The same command resumes" in refused(*server.command)
    assert not Path(TASK).exists()
    server.cut = None
    ok(*server.command)
    assert "already there" in ok(*server.command)
    assert server.starts == [0, 30_000 * ranges]
    assert "6 cases" in ok("check", TASK)
    assert not list(Path().glob("*.part"))


def test_a_whole_file_is_not_fetched_again_and_a_damaged_one_is_not_unpacked(server):
    Path(f"{TASK}.tar.part").write_bytes(server.content[:-1] + b"x")
    assert "checksum" in refused(*server.command)
    Path(f"{TASK}.tar.part").write_bytes(server.content)
    ok(*server.command)
    assert server.starts == [len(server.content)] * 2


@pytest.mark.parametrize("name", ["../evil", f"{TASK}/../../evil", "link"])
def test_an_archive_that_leaves_its_folder_is_refused(server, name):
    member = tarfile.TarInfo(name)
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, ".."
    server.serve(member)
    assert "leaves its folder" in refused(*server.command, "-o", "in/here")
    assert not list(Path().rglob("evil"))
    assert not Path("in/here", TASK).exists()


def test_wrong_names_give_their_cause(server):
    assert "Task03_Liver" in refused("download", "lever", *server.command[2:])
    assert "404" in refused("download", "3", *server.command[2:])
