"""Downloads Multi30k, English to German.

The corpus is by Elliott, Frank, Sima'an and Specia (2016), from Flickr30K, and is for
non-commercial research and education.
"""

import gzip
import hashlib
import os
import urllib.request
import zlib
from pathlib import Path

from fusedformer.transformer.errors import InputError
from fusedformer.transformer.files import write_bytes

URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
URL_VARIABLE = "FUSEDFORMER_MULTI30K_URL"
# Of the unpacked text.
SHA256 = {
    "test2016.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test2016.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
}
_LARGEST_BYTES = 1 << 23


def default_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "fusedformer", "multi30k")


def download(folder: Path) -> None:
    """Fetches the files that `folder` lacks. A file that is there already is never replaced."""
    for name, expected in SHA256.items():
        path = folder / name
        if path.exists():
            if hashlib.sha256(path.read_bytes()).hexdigest() != expected:
                raise InputError(f"{path} is not Multi30k's {name}; move it away to fetch that")
            continue
        url = (
            f"{os.environ.get(URL_VARIABLE, URL)}/{name.replace('test2016', 'test_2016_flickr')}.gz"
        )
        try:
            with urllib.request.urlopen(url, timeout=60) as reply, gzip.open(reply) as file:
                text = file.read(_LARGEST_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot download {url}: {error}") from None
        if hashlib.sha256(text).hexdigest() != expected:
            raise InputError(f"{url} does not have the expected checksum")
        write_bytes(path, text)
