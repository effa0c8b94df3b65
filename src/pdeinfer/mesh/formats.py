"""Mesh files in any format that meshio reads, with their groups of elements under the names that the file gives.

Elements are numbered through all of meshio's blocks. Where meshio loses names, they are read from the file here.
"""

import contextlib
import gzip
import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import meshio
import numpy as np

from pdeinfer.errors import InputError

type Groups = Iterator[tuple[str, np.ndarray]]  # the same name may come several times
type Names = Mapping[tuple[int, int], str]  # by the elements' dimension and their tag

_MOST_TAGS = 1000  # an array with more distinct values numbers the elements, and does not group them
# The readers that never give up at the end of a file, and what they read.
_WAITING = {"ansys": "bytes", "mdpa": "bytes", "ply": "bytes", "off": "text", "tecplot": "text"}


def read_file(path: Path) -> tuple[meshio.Mesh, dict[str, np.ndarray]]:
    """What meshio reads from a file, and the numbers of the elements in each group."""
    name = _format(path)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # meshio warns of what it loses, which is not lost here
            raw = _read(name, path)
        members = defaultdict(list)
        for group, elements in _GROUPS.get(name, _sets_and_tags)(raw, path):
            members[group].append(elements)
    except ImportError as error:
        raise InputError(f"this format needs the package {error.name}: pip install {error.name}") from None
    except InputError:
        raise
    except Exception as error:  # meshio lets through whatever its parsing raises
        raise InputError(f"this is not a mesh that can be read in the format {name} ({error!r:.150})") from None
    return raw, {group: np.concatenate(each) for group, each in members.items()}


class _FileThatEnds(io.FileIO):
    """Raises where a reader would wait for ever for the rest of a file that was cut short."""

    reads_at_end = 0

    def readinto(self, buffer: Any, /) -> int | None:
        count = super().readinto(buffer)
        self.reads_at_end += not count
        if self.reads_at_end > 100:
            raise EOFError("the file ends early")
        return count


def _read(name: str, path: Path) -> meshio.Mesh:
    if name == "gmsh":
        return _read_gmsh(path)
    # These two readers take no stream, and never return from such a file.
    parts = [path.with_suffix(ending) for ending in (".node", ".ele")] if name == "tetgen" else []
    if not all(re.search(rb"(?m)^[ \t]*\d", part.read_bytes()) for part in parts) or (
        name == "wkt" and (text := path.read_bytes()).count(b"(") != text.count(b")")
    ):
        raise EOFError("the file ends early")
    if name not in _WAITING:
        return getattr(meshio, name).read(str(path))
    with io.BufferedReader(_FileThatEnds(path)) as stream:
        return getattr(meshio, name).read(stream if _WAITING[name] == "bytes" else io.TextIOWrapper(stream))


def _format(path: Path) -> str:
    """The name of meshio's module for this file."""
    with path.open("rb") as stream:
        start = stream.read(100).lstrip()
    if not start:
        raise InputError("this is not a mesh: the file is empty")
    if start.startswith((b"$MeshFormat", b"$Comments")):
        return "gmsh"
    modules = {ending: names[0].split("-")[0] for ending, names in meshio.extension_to_filetypes.items()}
    modules = {ending: name for ending, name in modules.items() if hasattr(getattr(meshio, name), "read")}
    for ending, name in modules.items():
        if path.name.lower().endswith(ending):
            return name
    raise InputError(f"this is not a mesh from Gmsh, and its name ends in none of {' '.join(sorted(modules))}")


def _section(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"\n\$%b\r?\n(.*?)\n\$End%b" % (name.encode(), name.encode()), re.DOTALL)


def _read_gmsh(path: Path) -> meshio.Mesh:
    """Without names and entities: meshio keeps one group of each, and fails on an entity that is in none."""
    content = path.read_bytes()
    if b"\n$EndElements" not in content:
        raise InputError("this is not a mesh, or it was cut short: its elements do not end")
    if b"\n$PartitionedEntities" in content:
        raise InputError("the mesh is partitioned; save it whole, or in format 2.2")
    with tempfile.TemporaryDirectory() as folder:
        bare = Path(folder, "bare.msh")
        bare.write_bytes(_section("Entities").sub(b"", _section("PhysicalNames").sub(b"", content)))
        return meshio.gmsh.read(bare)


def _gmsh_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """A tag's sign gives the direction of an entity in its group, which does not matter here."""
    content = path.read_bytes()
    listed = b"".join(_section("PhysicalNames").findall(content)).decode(errors="replace")
    names = {(int(dim), int(tag)): name for dim, tag, name in re.findall(r'(\d) +(\d+) +"?([^"\r\n]+)', listed)}
    if entities := _section("Entities").search(content):
        header = _section("MeshFormat").findall(b"\n" + content)[0].decode("latin-1").split()
        tags = _physical_tags(entities[1], version=header[0], binary=header[1] == "1", size_bytes=int(header[2]))
        found = _by_tag(raw, raw.cell_data["gmsh:geometrical"])
        tagged = [(abs(tag), dim, members) for entity, dim, members in found for tag in tags.get((dim, entity), ())]
    else:
        tagged = list(_by_tag(raw, [np.abs(each) for each in raw.cell_data.get("gmsh:physical", [])]))
    for tag, dim, members in sorted(tagged, key=lambda each: each[0]):
        if tag:
            yield names.get((dim, tag), str(tag)), members


def _physical_tags(section: bytes, *, version: str, binary: bool, size_bytes: int) -> dict[tuple[int, int], list[int]]:
    """Of each entity, by its dimension and number, from the section $Entities."""
    stream, words, size = io.BytesIO(section), iter(section.split()), f"u{size_bytes}"

    def take(kind: str, count: int = 1) -> list[int]:
        if binary:
            return np.frombuffer(stream.read(count * np.dtype(kind).itemsize), kind, count).tolist()
        return [np.dtype(kind).type(next(words)).item() for _ in range(count)]

    tags = {}
    for dimension, count in enumerate(take(size, 4)):
        for _ in range(count):
            (entity,) = take("i4")
            take("f8", 6 if dimension or version == "4.0" else 3)  # the bounding box
            tags[dimension, entity] = take("i4", *take(size))
            if dimension:
                take("i4", *take(size))  # the entities that bound it
    return tags


def _starts(raw: meshio.Mesh) -> np.ndarray:
    return np.cumsum([0, *map(len, raw.cells)])


def _by_tag(raw: meshio.Mesh, tags: list[np.ndarray]) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each tag in each block: the tag, the block's dimension, and the elements."""
    for block, start, own in zip(raw.cells, _starts(raw), tags, strict=False):
        order = np.argsort(own.ravel(), kind="stable")
        values, firsts = np.unique(own.ravel()[order], return_index=True)
        for value, members in zip(values.tolist(), np.split(order, firsts[1:]), strict=False):
            yield value, block.dim, start + members


def _sets_and_tags(raw: meshio.Mesh, path: Path) -> Groups:
    """Named sets of elements, or else tags, which are named in the field data as [tag, dimension]."""
    for name, blocks in raw.cell_sets.items():
        yield from ((name, start + np.asarray(own, int)) for start, own in zip(_starts(raw), blocks, strict=False))
    if not raw.cell_sets:
        pairs = {name: each for name, each in raw.field_data.items() if np.shape(each) == (2,)}
        yield from _tags(raw, {(dim, tag): name for name, (tag, dim) in pairs.items()})


def _tags(raw: meshio.Mesh, names: Names) -> Groups:
    """From arrays with an integer for each element. Where there are several, an array's name goes before the tag."""
    arrays = {
        key: blocks
        for key, blocks in raw.cell_data.items()
        if all(own.dtype.kind in "iu" and own.size == len(own) for own in blocks)
        and len(values := np.unique(np.concatenate(blocks))) <= _MOST_TAGS
        and values.any()
        and (key == "gmsh:physical" or "gmsh:physical" not in raw.cell_data)
    }
    for key, blocks in arrays.items():
        prefix = re.sub(r"\W", "_", key) + "_" if len(arrays) > 1 else ""
        for tag, dim, members in sorted(_by_tag(raw, blocks), key=lambda each: each[0]):
            if tag >= 0:
                yield prefix + names.get((dim, tag), str(tag)), members


def _abaqus_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """meshio loses members of sets that are stated in several places, on *ELEMENT lines, or through other sets."""
    text = re.sub(r"(?m)^\*\*.*\n", "", path.read_text(errors="replace"))
    numbers: dict[str, dict[str, int]] = {"nset": {}, "elset": {}}  # by the label in the file
    sets: dict[str, dict[str, list[int]]] = {"nset": defaultdict(list), "elset": defaultdict(list)}
    blocks = {"node": iter([raw.points]), "element": (block.data for block in raw.cells)}
    for keyword, options, body in re.findall(r"(?m)^\*([^,\n]*)(.*)([^*]*)", text):
        keyword = keyword.strip().lower()
        kind = {"node": "nset", "element": "elset"}.get(keyword, keyword)
        words = re.findall(r"[^,\s]+", body)
        if keyword == "include" or (keyword == "instance" and words) or (keyword == "node" and numbers[kind]):
            raise InputError("write the mesh with one *NODE list, and with no moved *INSTANCE and no *INCLUDE")
        if keyword in blocks:
            rows = next(blocks[keyword])
            words = words[:: rows.shape[1] + 1]
            numbers[kind] |= dict(zip(words, len(numbers[kind]) + np.arange(len(rows)), strict=True))
        elif kind in sets and re.search(r"(?i), *generate", options):
            first, last, step = map(int, [*words, "1"] if len(words) == 2 else words)
            words = [label for label in numbers[kind] if int(label) in range(first, last + 1, step)]
        for name in re.findall(rf'(?i), *{kind} *= *"?([^,"]+)', options) if kind in sets else ():
            for word in words:
                sets[kind][name.strip()] += [numbers[kind][word]] if word.isdigit() else sets[kind][word]
    raw.point_sets = {name: np.array(nodes, int) for name, nodes in sets["nset"].items()}
    return ((name, np.array(members, int)) for name, members in sets["elset"].items())


def _exodus_groups(raw: meshio.Mesh, path: Path) -> Groups:
    return ((f"block_{index + 1}", _starts(raw)[index] + np.arange(len(each))) for index, each in enumerate(raw.cells))


def _flac3d_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """meshio names a set kind:name:slot, and numbers its members through all blocks."""
    return ((name.split(":")[1], np.concatenate(blocks)) for name, blocks in raw.cell_sets.items())


def _med_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """A tag stands for a family of groups."""
    for name in sorted({name for family in raw.point_tags.values() for name in family}):
        tags = [tag for tag, family in raw.point_tags.items() if name in family]
        raw.point_sets[name] = np.flatnonzero(np.isin(raw.point_data.get("point_tags", []), tags))
    for tag, _, members in _by_tag(raw, raw.cell_data.get("cell_tags", [])):
        yield from ((name, members) for name in raw.cell_tags.get(tag, ()))


def _netgen_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """Several tags may have one name, of which meshio keeps the last."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as stream:
        lists = dict(re.findall(r"^(materials|bcnames)\n\d+\n((?:\d.*\n)*)", stream.read(), re.MULTILINE))
    dimension = raw.points.shape[1]
    rows = {dimension - (key == "bcnames"): re.findall(r"(\d+)[ \t]+(\S.*)", text) for key, text in lists.items()}
    return _tags(raw, {(dim, int(tag)): name.strip() for dim, each in rows.items() for tag, name in each})


def _su2_groups(raw: meshio.Mesh, path: Path) -> Groups:
    """meshio gives a marker that is no number the tag after that of the marker before it."""
    names, tag = {}, 0
    for name in re.findall(r"^ *MARKER_TAG *= *(\S+)", path.read_text(), re.MULTILINE):
        tag = int(name) if name.isdigit() else tag + 1
        names[raw.points.shape[1] - 1, tag] = name
    return _tags(raw, names)


_GROUPS: dict[str, Callable[[meshio.Mesh, Path], Groups]] = {
    "abaqus": _abaqus_groups,
    "exodus": _exodus_groups,
    "flac3d": _flac3d_groups,
    "gmsh": _gmsh_groups,
    "med": _med_groups,
    "netgen": _netgen_groups,
    "su2": _su2_groups,
}
