"""Downloads that show their progress, and resume."""

import shutil
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from autoseg.core.errors import AutosegError
from autoseg.core.progress import Progress
from autoseg.core.units import format_bytes

_PIECE, _PATIENCE_SECONDS = 2**20, 60
_ALREADY_WHOLE = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def fetch(url: str, part: Path) -> None:
    have = part.stat().st_size if part.exists() else 0
    try:
        request = Request(url, headers={"Range": f"bytes={have}-"} if have else {})
        with urlopen(request, timeout=_PATIENCE_SECONDS) as reply:
            have = have if reply.status == HTTPStatus.PARTIAL_CONTENT else 0
            total = have + (reply.length or 0)
            if (needed := 2 * total - have) > (free := shutil.disk_usage(part.parent).free):
                raise AutosegError(
                    f"{part.parent} has {format_bytes(free)} free, and fetching and unpacking need "
                    f"{format_bytes(needed)}. Free some, or choose another folder."
                )
            with part.open("ab" if have else "wb") as file, Progress("Downloading", have / max(total, 1)) as progress:
                while piece := reply.read1(_PIECE):
                    have += file.write(piece)
                    progress.update(have / max(total, have), f"{format_bytes(have)} of {format_bytes(total)}")
            if have < total:
                raise ConnectionError(f"it ended after {format_bytes(have)} of {format_bytes(total)}")
    except (URLError, HTTPException, ConnectionError, TimeoutError) as error:
        if not (isinstance(error, HTTPError) and error.code == _ALREADY_WHOLE):
            cause = error if isinstance(error, HTTPError) else getattr(error, "reason", error)
            raise AutosegError(f"{url} could not be fetched: {cause}. The same command resumes.") from error
