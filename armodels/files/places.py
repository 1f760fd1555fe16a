"""Where armodels keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("ARMODELS_CACHE") or platformdirs.user_cache_dir("armodels")).expanduser()
