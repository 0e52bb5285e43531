"""Unpacks gym 0.21 into a directory, for the tests. pip can no longer build it."""

import hashlib
import io
import os
import re
import sys
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path

NAME = "gym-0.21.0"
SHA256 = "0fd1ce165c754b4017e37a617b097c032b8c3feb8a0394ccc8777c7c50dddff3"


def main(target: Path) -> None:
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/gym/"
    with urllib.request.urlopen(index, timeout=60) as reply:
        links = re.findall(rf'href="([^"#]*{re.escape(NAME)}\.tar\.gz)', reply.read().decode())
    with urllib.request.urlopen(urllib.parse.urljoin(index, links[0]), timeout=60) as reply:
        data = reply.read()
    if (found := hashlib.sha256(data).hexdigest()) != SHA256:
        sys.exit(f"{NAME} has the unexpected SHA-256 {found}")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            if member.name.startswith(f"{NAME}/gym/") and member.name.endswith(".py"):
                path = target / member.name.partition("/")[2]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
