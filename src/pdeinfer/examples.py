"""The example problems that come with the package."""

import os
import shutil
import tomllib
from pathlib import Path

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import no_such


def _folder() -> Path:
    """A wheel holds a copy of the checkout's examples."""
    package = Path(__file__).parent
    return package / "example_files" if (package / "example_files").is_dir() else package.parents[1] / "examples"


def list_examples() -> dict[str, str]:
    """Return the title of each example, by name."""
    files = sorted(_folder().glob("*/problem.toml"))
    return {file.parent.name: tomllib.loads(file.read_text("utf-8")).get("title", "") for file in files}


def copy_example(name: str, destination: str | os.PathLike[str] | None = None) -> Path:
    """Copy an example out of the package, and return the path of its problem file.

    Args:
        name: One of `list_examples()`.
        destination: A new or empty folder; by default one of the example's name.
    """
    if name not in list_examples():
        raise no_such("example", name, list_examples())
    target = Path(destination or name)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is there already; name a new or empty folder")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(_folder() / name, target, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return target / "problem.toml"
