"""Who owns which fields (`metadata.managedFields`), and server-side apply."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document, encode, timestamp, without
from kcache.testing.apiserver.schemas import (
    ANYTHING,
    LIST_KEYS,
    LIST_TYPE,
    MAP_TYPE,
    Schema,
    child,
)
from kcache.testing.apiserver.status import StatusError, quote

# Steps are spelled as in FieldsV1: `f:name` for a field, `k:{...}` or `v:...` for a list's item.
Path = tuple[str, ...]

_NODE = object()  # Stands for the value of a map or list whose members are owned one by one.
_OWNED_METADATA = {"labels", "annotations", "finalizers", "ownerReferences", "generateName"}


class Manager(NamedTuple):
    """Identifies one entry of `managedFields`."""

    name: str
    operation: str
    subresource: str = ""


class Ownership:
    """The managers of one object, and the paths that each owns."""

    def __init__(self, schema: Schema, entries: Iterable[Document]) -> None:
        self._schema = schema
        self._paths: dict[Manager, set[Path]] = {}
        self._entries: dict[Manager, Document] = {}
        for entry in entries:
            if entry.get("operation") and isinstance(entry.get("fieldsV1"), dict):
                manager = Manager(
                    entry.get("manager", ""), entry["operation"], entry.get("subresource", "")
                )
                self._paths[manager] = set(_read_paths(entry["fieldsV1"]))
                self._entries[manager] = entry

    def update(self, manager: Manager, old: Document, new: Document) -> None:
        """Give a manager the fields that it changed."""
        changed, removed = self._compare(old, new)
        self._disown(changed | removed)
        if changed:
            self._own(manager, self._paths.get(manager, set()) | changed, new)

    def merge(self, manager: Manager, live: Document, wanted: Document, *, force: bool) -> Document:
        """The object after an apply. The manager then owns exactly the fields of `wanted`."""
        if live and not self._paths:
            self.update(Manager("before-first-apply", "Update"), {}, live)
        merged: Document = _merge(live, wanted, self._schema)
        changed, _ = self._compare(live, merged)
        others = {other: paths for other, paths in self._paths.items() if other != manager}
        conflicts = [(other, path) for other in others for path in sorted(others[other] & changed)]
        if conflicts and not force:
            raise self._conflict(conflicts)
        self._disown(changed)
        values = self._values(wanted)
        parents = {path[:-1] for path in values}
        # An applier owns its leaves and list items, but not the maps that merely lead to them.
        paths = {path for path in values if path not in parents or path[-1][0] == "k"}
        before = self._paths.get(manager, set())
        if changed or paths != before:
            self._own(manager, paths, wanted)
        kept = {p[:n] for owned in self._paths.values() for p in owned for n in range(len(p) + 1)}
        # A dropped list item goes whole, unless another manager owns the item itself.
        owned = set().union(*self._paths.values())
        dropped = {p for p in before - paths if p not in (owned if p[-1][0] == "k" else kept)}
        result: Document = _prune(merged, self._schema, (), dropped, kept)
        self._disown(self._compare(live, result)[1])
        return result

    def write(self, document: Document) -> None:
        entries = [
            self._entries[manager] | {"fieldsV1": _write_paths(paths)}
            for manager, paths in self._paths.items()
            if paths
        ]
        entries.sort(key=lambda e: (e["operation"], e.get("time", ""), e.get("manager", "")))
        document["metadata"].pop("managedFields", None)
        if entries:
            document["metadata"]["managedFields"] = entries

    def _own(self, manager: Manager, paths: set[Path], document: Document) -> None:
        self._paths[manager] = paths
        self._entries[manager] = {
            "manager": manager.name,
            "operation": manager.operation,
            "apiVersion": document["apiVersion"],
            "time": timestamp(),
            "fieldsType": "FieldsV1",
        } | ({"subresource": manager.subresource} if manager.subresource else {})

    def _disown(self, paths: set[Path]) -> None:
        for owned in self._paths.values():
            owned -= paths

    def _compare(self, old: Document, new: Document) -> tuple[set[Path], set[Path]]:
        same = [key for key in old.keys() & new.keys() if old[key] == new[key]]
        before, after = (self._values(without(each, same)) for each in (old, new))
        changed = {path for path in after if path not in before or before[path] != after[path]}
        return changed, before.keys() - after.keys()

    def _values(self, document: Document) -> dict[Path, Any]:
        metadata = document.get("metadata") or {}
        ownable = without(document, ("apiVersion", "kind"))
        ownable["metadata"] = {k: v for k, v in metadata.items() if k in _OWNED_METADATA}
        values = dict(_walk(ownable, self._schema, ()))
        del values["f:metadata",]
        if dig(self._schema, "properties", "spec", "title"):
            # In a built-in kind these are structs that always exist, so no manager owns them.
            values.pop(("f:spec",), None)
            values.pop(("f:status",), None)
        return values

    def _conflict(self, conflicts: list[tuple[Manager, Path]]) -> StatusError:
        causes = []
        for manager, path in conflicts:
            who = quote(manager.name)
            if manager.subresource:
                who += f" with subresource {quote(manager.subresource)}"
            if manager.operation == "Update":
                who += f" using {self._entries[manager].get('apiVersion')}"
            field = "".join(map(_describe, path))
            causes.append(
                {
                    "reason": "FieldManagerConflict",
                    "message": f"conflict with {who}",
                    "field": field,
                }
            )
        listed = "\n".join(f"{cause['message']}: {cause['field']}" for cause in causes)
        count = f"{len(causes)} conflict{'s' if len(causes) > 1 else ''}"
        return StatusError(409, f"Apply failed with {count}: {listed}", details={"causes": causes})


def _members(value: Any, schema: Schema) -> dict[str, tuple[Any, Schema]] | None:
    """The parts of a value by their steps, or None if it is owned as a whole."""
    if isinstance(value, dict) and schema.get(MAP_TYPE) != "atomic":
        return {f"f:{key}": (each, child(schema, key) or ANYTHING) for key, each in value.items()}
    if isinstance(value, list) and schema.get(LIST_TYPE) == "set":
        return {f"v:{encode(each).decode()}": (each, {MAP_TYPE: "atomic"}) for each in value}
    if isinstance(value, list) and schema.get(LIST_TYPE) == "map":
        return {_item_step(each, schema): (each, schema["items"]) for each in value}
    return None


def _item_step(item: Any, schema: Schema) -> str:
    keys = {}
    for key in schema[LIST_KEYS]:
        default = dig(schema, "items", "properties", key, "default")
        value = dig(item, key)
        keys[key] = value if value is not None else "TCP" if key == "protocol" else default
    return f"k:{encode(keys).decode()}"


def _walk(value: Any, schema: Schema, path: Path) -> Iterator[tuple[Path, Any]]:
    members = _members(value, schema)
    if path:
        yield path, value if members is None else _NODE
    for step, (member, member_schema) in (members or {}).items():
        yield from _walk(member, member_schema, (*path, step))


def _rebuild(like: Any, members: dict[str, Any]) -> Any:
    if isinstance(like, list):
        return list(members.values())
    return {step[2:]: value for step, value in members.items()}


def _merge(live: Any, wanted: Any, schema: Schema) -> Any:
    ours, theirs = _members(wanted, schema), _members(live, schema)
    if ours is None or theirs is None or type(live) is not type(wanted):
        return wanted
    # The applier's items take its order, in the places that they already hold among the others.
    order = iter(ours)
    steps = [next(order) if step in ours else step for step in theirs] + list(order)
    merged = {}
    for step in steps:
        current = theirs[step][0] if step in theirs else None
        merged[step] = _merge(current, *ours[step]) if step in ours else current
    return _rebuild(wanted, merged)


def _prune(value: Any, schema: Schema, path: Path, dropped: set[Path], kept: set[Path]) -> Any:
    members = _members(value, schema)
    if members is None or not dropped:
        return value
    remaining = {}
    for step, (member, member_schema) in members.items():
        here = (*path, step)
        if here not in dropped:
            pruned = _prune(member, member_schema, here, dropped, kept)
            emptied = bool(member) and not pruned
            if not emptied or here in kept:
                remaining[step] = pruned
    return _rebuild(value, remaining)


def _read_paths(tree: Document, path: Path = ()) -> Iterator[Path]:
    if path and (not tree or "." in tree):
        yield path
    for step, subtree in tree.items():
        if step != "." and isinstance(subtree, dict):
            yield from _read_paths(subtree, (*path, step))


def _write_paths(paths: set[Path]) -> Document:
    tree: Document = {}
    for path in sorted(paths, key=len, reverse=True):
        node = tree
        for step in path:
            node = node.setdefault(step, {})
        if node:
            node["."] = {}
    return tree


def _describe(step: str) -> str:
    if step.startswith("f:"):
        return f".{step[2:]}"
    if step.startswith("v:"):
        return f"[={step[2:]}]"
    pairs = (pair.replace('":', "=", 1).removeprefix('"') for pair in step[3:-1].split(","))
    return f"[{','.join(pairs)}]"
