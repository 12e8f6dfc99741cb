"""Write a result to a file, and read it back."""

import importlib.metadata
import io
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import xarray as xr

from bmxjax.models.data.validation import listing
from bmxjax.storage import encoding
from bmxjax.storage.kinds import KINDS

FORMAT = 1
_GROUP = "bmxjax"


def save(result: Any, path: str | os.PathLike[str], *, log_likelihood: bool | None = None) -> None:
    """Write a result, with the data that it was fitted to, as a netCDF file that ArviZ opens.

    A file that is already there is replaced only once the new one is whole. An evidence that has
    not been computed yet is computed now.

    Args:
        result: What `fit`, `fit_batch`, `select`, `stack`, `optimize` or `given` returned.
        path: The file, by convention ending in ".nc".
        log_likelihood: As for `to_arviz`.
    """
    name = next((name for name, kind in KINDS.items() if type(result) is kind.result), None)
    if name is None:
        raise TypeError(
            f"save(result, path) takes one of {listing(KINDS)}; got {type(result).__name__}."
        )
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"path is {os.fspath(path)!r}; it must be a file in a folder that exists.")
    variables = encoding.encode(KINDS[name].pack(result))
    groups = result._export(log_likelihood).groups() if hasattr(result, "_export") else {}
    groups[_GROUP] = xr.Dataset(
        {label: (f"{label}_index", values) for label, values in variables.items()},
        attrs={"format": FORMAT, "kind": name, "version": importlib.metadata.version("bmxjax")},
    )
    _replace(target, _as_netcdf(groups))


def load(path: str | os.PathLike[str], model: Any = None) -> Any:
    """Return the result that `save` wrote. No code in the file is run.

    Args:
        path: The file.
        model: What a file cannot hold, and only predictions and leave-one-out scores need. For a
            `Posterior` or a batch, the combination that was fitted. For a `Stack`, a dict of those,
            or the Average; and with weights that depend on x, a tuple (models, weights) or (models,
            weights, prior). For a `Selection`, its formula, if that calls other functions than
            formulaic's and NumPy's elementwise ones. It is checked against the file.
    """
    label = repr(os.fspath(path))
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf", phony_dims="access") as tree:
                stored = tree[_GROUP].to_dataset().load() if _GROUP in tree else xr.Dataset()
                pointwise = tree["log_likelihood"].get("y") if "log_likelihood" in tree else None
                pointwise = None if pointwise is None else pointwise.to_numpy()
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{label} is cut short, damaged, or not a netCDF-4 file. Copy or save it again."
            ) from error
    if "format" not in stored.attrs:
        raise ValueError(f"{label} was not written by bmxjax.save. Open it with xarray or ArviZ.")
    if stored.attrs["format"] > FORMAT or stored.attrs["kind"] not in KINDS:
        raise ValueError(
            "{} holds a {kind} in format {format}, from bmxjax {version}. This release reads {} up "
            "to format {}; upgrade bmxjax.".format(label, listing(KINDS), FORMAT, **stored.attrs)
        )
    record = encoding.decode({str(name): variable.to_numpy() for name, variable in stored.items()})
    return KINDS[stored.attrs["kind"]].unpack(record | {"log_likelihood": pointwise}, model)


def _as_netcdf(groups: dict[str, xr.Dataset]) -> memoryview:
    """In memory HDF5 needs no file locks, which clusters often lack, and meets no full disk."""
    encoding = {
        f"/{label}": {
            # Floats do not compress, but for the zeros of a selection's draws.
            name: {"fletcher32": True, "zlib": label == "posterior" or variable.dtype.kind != "f"}
            | ({"complevel": 1} if label == "posterior" else {})
            for name, variable in group.items()
            if variable.size
        }
        for label, group in groups.items()
    }
    buffer = io.BytesIO()
    xr.DataTree.from_dict(groups).to_netcdf(buffer, engine="h5netcdf", encoding=encoding)
    return buffer.getbuffer()


def _replace(target: Path, content: memoryview) -> None:
    partial = target.with_name(f".bmxjax-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
