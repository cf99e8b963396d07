"""The checksums of compressed voxels. ITK and nibabel stop short of them, and return a damaged file's wrong values."""

from pathlib import Path

from isal import isal_zlib

GZIP = b"\x1f\x8b"
_PIECE = 2**20
_GZIP_OR_ZLIB = 47  # as `wbits`


def verify(path: Path, start: int = 0) -> None:
    """Raises an error unless the stream from that byte on is whole, with any further members of a gzip file."""
    with path.open("rb") as file:
        file.seek(start)
        pending = b""
        while True:
            stream = isal_zlib.decompressobj(_GZIP_OR_ZLIB)
            while not stream.eof:
                pending = pending or file.read(_PIECE)
                if not (stream.decompress(pending, _PIECE) or pending or stream.eof):
                    raise EOFError("its compressed voxels end early")
                pending = stream.unconsumed_tail
            if not (pending := stream.unused_data + file.read(_PIECE)).startswith(GZIP):
                return


def verify_if_gzip(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            if file.read(len(GZIP)) == GZIP:
                verify(path)
