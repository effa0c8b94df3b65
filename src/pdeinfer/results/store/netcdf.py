"""netCDF files that show when they are damaged.

HDF5's Fletcher-32 checksums, which every reader tests, cover chunked arrays alone. They miss scalars, the heap that
holds strings and string attributes, and a chunk that is all zeros; and HDF5 can loop for ever on a damaged heap. So
the SHA-256 of the whole file follows HDF5's end-of-file address, where other readers do not look, and is tested first.
"""

import hashlib
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import xarray as xr

from pdeinfer.errors import InputError

_SUPERBLOCK = b"\x89HDF\r\n\x1a\n\x00"  # of version 0, which h5py writes
_END_ADDRESS = slice(40, 48)
_BLOCK = 1 << 20
_CHUNK_VALUES = 1 << 16


def write(tree: xr.DataTree, path: Path) -> None:
    """Write `tree` with its checksums. It is made in memory, as HDF5 crashes after a write that fails."""
    encoding = {
        node.path: {
            name: {"fletcher32": True, "chunksizes": _chunks(variable.shape)}
            for name, variable in node.to_dataset(inherit=False).variables.items()
            if variable.ndim and variable.size and variable.dtype.kind in "biuf"
        }
        for node in tree.subtree
    }
    memory = io.BytesIO()
    tree.to_netcdf(memory, engine="h5netcdf", encoding=encoding)
    with path.open("wb") as file, ThreadPoolExecutor(1) as thread:
        total = thread.submit(hashlib.sha256, memory.getbuffer())
        file.write(memory.getbuffer())
        file.write(total.result().digest())


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Runs of whole rows, which HDF5 copies far faster than the tiles that it would choose."""
    sizes, room = [], _CHUNK_VALUES
    for length in reversed(shape):
        pieces = -(-length // max(room, 1))
        sizes.append(-(-length // pieces))
        room //= length
    return tuple(reversed(sizes))


def verify(path: Path) -> bool:
    """Whether the file ends in a SHA-256. Raises `InputError` if that, or the file's length, is wrong."""
    with path.open("rb") as file:
        start = file.read(_END_ADDRESS.stop)
        end, size = int.from_bytes(start[_END_ADDRESS], "little"), file.seek(0, io.SEEK_END)
        if not start.startswith(_SUPERBLOCK) or end == size:
            return False
        if end > size:
            raise InputError(f"{path} is damaged: it is cut short. Restore it from a copy, or run again")
        file.seek(0)
        total = hashlib.sha256()
        for offset in range(0, end, _BLOCK):
            total.update(file.read(min(_BLOCK, end - offset)))
        if file.read(total.digest_size) != total.digest():
            raise InputError(f"{path} is damaged: its checksum does not match. Restore it from a copy, or run again")
    return True


@contextmanager
def opened(path: Path) -> Iterator[xr.DataTree]:
    """The tree in a file, read on demand. Any fault in reading it is an `InputError`."""
    try:
        verify(path)
        with xr.open_datatree(path, engine="h5netcdf", decode_times=False, decode_timedelta=False) as tree:
            yield tree
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a file without checksums can fail in any way
        raise InputError(f"{path} is damaged, or cannot be read as a result: {' '.join(str(error).split())}") from None
