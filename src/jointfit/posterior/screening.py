"""Looking into an HDF5 file, before it is read or replaced.

HDF5 can point to other files, and load a plugin to decompress an array. Fit files do neither.
"""

from pathlib import Path

import h5py

from jointfit.errors import InputError

_MOST_OBJECTS = 20_000
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_MOST_GROWTH = 100  # of the arrays over the file, should someone have compressed it


def require_self_contained(path: Path) -> None:
    def refuse(what: str) -> InputError:
        return InputError(f"{path} was not written by jointfit, and is refused: it {what}.")

    with h5py.File(path, "r") as file:
        groups, seen, size = [file["/"]], {file["/"].id}, 0
        while groups:
            group = groups.pop()
            for name in group:
                if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                    raise refuse("has a link to another place or file")
                item = group[name]
                if item.id in seen or len(seen) > _MOST_OBJECTS:
                    raise refuse("has a loop of groups, or too many of them")
                seen.add(item.id)
                if isinstance(item, h5py.Group):
                    groups.append(item)
                elif isinstance(item, h5py.Dataset):
                    if item.is_virtual or item.external:
                        raise refuse("takes an array from another file")
                    if not set(item.filter_ids) <= _BUILT_IN_FILTERS:
                        raise refuse("needs a plugin to read an array")
                    size += item.nbytes
    if size > _MOST_GROWTH * path.stat().st_size:
        raise refuse(f"declares {size / 1e9:.1f} GB of arrays, far more than it holds")
