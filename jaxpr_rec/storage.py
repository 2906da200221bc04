"""Models on disk: one .npz file of plain arrays with a JSON manifest, and no pickle."""

import dataclasses
import enum
import functools
import json
import os
import sys
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpr_rec._core.columns import columns_of, with_columns
from jaxpr_rec._core.labels import Labels
from jaxpr_rec._core.precise import Precise, precise
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.settings import Settings
from jaxpr_rec._core.windows import Window, built_in

FORMAT, VERSION = "jaxpr_rec", 1


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model, a result, or a list or dict of them to exactly this path.

    The file appears whole or not at all. A model that holds a function of yours is refused, because a file that
    held code would not be safe to open.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pr.save(pathlib.Path(folder, "model.npz"), pr.classify.linear([1.0], classes=["no", "yes"]))
    ...     print(pr.load(pathlib.Path(folder, "model.npz")).predict(2.0))
    yes
    """
    if not is_concrete(model):
        raise ValueError("model holds traced values. Return it from jit or vmap, and save it outside.")
    arrays: dict[str, Any] = {}
    manifest = {"format": FORMAT, "version": VERSION, "model": _encode(model, arrays, "model")}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save {target.name} in.")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            np.savez(file, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. A truncated, foreign or newer file raises a ValueError that says which."""
    with Path(path).open("rb") as file:
        start = file.read(4)
        if not b"PK\x03\x04".startswith(start):
            raise ValueError(f"{path} is not a jaxpr_rec model: it is not an .npz file.")
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return _decode(_manifest(arrays, path)["model"], arrays, _types(len(sys.modules)))
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _manifest(arrays: Any, path: Any) -> dict[str, Any]:
    try:
        manifest = json.loads(bytes(arrays["manifest"]))
    except (KeyError, ValueError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a jaxpr_rec model: it has no manifest of one.")
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{path} has the newer format {manifest['version']}, and this release reads up to {VERSION}. "
            "Upgrade jaxpr_rec."
        )
    return manifest


def _name(cls: type) -> str:
    """With its package and not its module, so that files can be reorganised without a new format."""
    return f"{cls.__module__.split('.')[1].strip('_')}.{cls.__name__}"


def _is_record(cls: Any) -> bool:
    is_ours = isinstance(cls, type) and cls.__module__.startswith("jaxpr_rec.")
    return is_ours and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


@functools.lru_cache(maxsize=1)
def _types(modules_imported: int) -> dict[str, type]:
    """All that a file can name: the library's own records, whose constructors only store their fields."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("jaxpr_rec."))
    return {_name(cls): cls for module in modules for cls in vars(module).values() if _is_record(cls)}


def _encode(value: Any, arrays: dict[str, Any], where: str) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _encode_array(value, arrays, where)
    if isinstance(value, enum.IntEnum):
        return int(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, Labels):
        return {"labels": _encode_labels(value, arrays, where)}
    if isinstance(value, Window) and value.is_built_in:
        return {"window": value.name, "radial": value.radial}
    if isinstance(value, Settings):  # the checks are code, and the model's report holds their verdict
        value = dataclasses.replace(value, ranges=())
    if _is_record(type(value)) and not isinstance(value, Window):
        names = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else value._fields
        )
        fields = _encode({name: getattr(value, name) for name in names}, arrays, where)["dict"]
        columns = columns_of(value)
        return {"type": _name(type(value)), "fields": fields} | ({"columns": columns} if columns else {})
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(item, arrays, f"{where}[{i}]") for i, item in enumerate(value)]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item, arrays, f"{where}.{key}") for key, item in value.items()}}
    kind = "a function of yours" if callable(value) or isinstance(value, Window) else f"a {type(value).__name__}"
    raise ValueError(
        f"{where} is {kind}, and a saved model holds only arrays and the library's own types, never code. "
        "Save jax.tree.leaves(model) yourself, or export the method that you need with jax.export."
    )


def _encode_array(value: Any, arrays: dict[str, Any], where: str) -> Any:
    name = f"{len(arrays)}"
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        arrays[name] = np.asarray(jax.random.key_data(value))
        return {"array": name, "key": str(jax.random.key_impl(value))}
    if value.dtype == object:
        raise ValueError(f"{where} is an array of Python objects, which only pickle could hold.")
    # NumPy's format has no bfloat16, and float32 holds the same numbers.
    arrays[name] = np.asarray(value, np.float32 if value.dtype.kind == "V" else None)
    return {"array": name} if isinstance(value, jax.Array) else {"numpy": name}


def _encode_labels(labels: Labels, arrays: dict[str, Any], where: str) -> Any:
    is_plain = labels.classes.dtype == object
    return _encode(list(labels.values) if is_plain else labels.classes, arrays, where)


def _decode(node: Any, arrays: Any, types: dict[str, type]) -> Any:
    def inner(node: Any) -> Any:
        return _decode(node, arrays, types)

    match node:
        case {"array": name, "key": implementation}:
            return jax.random.wrap_key_data(arrays[name], impl=implementation)
        case {"array": name}:
            return jax.device_put(arrays[name])
        case {"numpy": name}:
            return arrays[name][()]
        case {"dtype": name}:
            return np.dtype(name)
        case {"labels": {"numpy": name}}:
            return Labels.of(arrays[name])
        case {"labels": values}:
            return Labels.of(np.array(inner(values), object))
        case {"window": name, "radial": radial}:
            return built_in(name, radial)
        case {"type": "core.Precise", "fields": {"value": {"array": name}, "bits": None, "rest": rest}}:
            # float64 that was saved under jax_enable_x64 keeps its digits without it.
            value = arrays[name]
            is_held = jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype
            numbers = Precise(jax.device_put(value)) if is_held else precise(value)
            return numbers if rest is None else dataclasses.replace(numbers, rest=inner(rest))
        case {"type": name, "fields": fields}:
            return with_columns(types[name](**inner({"dict": fields})), node.get("columns"))
        case {"dict": items}:
            return {key: inner(item) for key, item in items.items()}
        case {"list": items}:
            return list(map(inner, items))
        case {"tuple": items}:
            return tuple(map(inner, items))
    return node
