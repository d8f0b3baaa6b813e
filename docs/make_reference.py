"""Prints docs/reference.md from the docstrings. `make reference` writes it."""

import ast
import re
from pathlib import Path

import griffe

MODULES = [
    *("controller", "drain", "fleet", "metrics", "program", "testing", "typed"),
    # Last, since a name is described where it first appears, and these repeat many.
    *("kubernetes", "kubernetes.aio", "kubernetes.controller", "kubernetes.drain"),
]
STATISTICS = [
    *(f"statistics.{each}Statistics" for each in ("Request", "Retry", "Throttle", "Write")),
    *("statistics.WriteCost", "statistics.QuotaStatistics", "traffic.Traffic"),
]
HEAD = """\
# API reference

The names that these modules export are the public ones, and are kept compatible. So are their
attributes and methods that do not begin with an underscore. Times are in seconds. Drop-in calls
raise what the stock client raises, and a bad argument is a `TypeError` or a `ValueError`.

This page is generated from the docstrings, by `make reference`.
"""


def signature(name: str, function: griffe.Function) -> str:
    parts, kind = [], griffe.ParameterKind
    for each in function.parameters:
        stars = {kind.var_positional: "*", kind.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if each.name not in ("self", "cls"):
            default = "" if stars or each.default is None else f"={each.default}"
            parts.append(f"{stars}{each.name}{default}")
    prefix = "await " if "async" in function.labels else ""
    return f"`{prefix}{name}({', '.join(parts)})`"


def prose(thing: griffe.Object) -> list[str]:
    """A docstring as paragraphs and lists."""
    blocks = []
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if isinstance(section.value, str):
            blocks.append(section.value)
        elif isinstance(section.value, list):
            verb = {"raises": "Raises ", "returns": "Returns"}.get(section.kind.value, "")
            for each in section.value:
                name = each.annotation if verb == "Raises " else each.name
                label = f"`{name}`" if name else ""
                blocks.append(f"- {verb}{label}: {one_line(each.description)}")
    return blocks


def one_line(text: str) -> str:
    return " ".join(text.split())


def members_of(owner: griffe.Class) -> list[str]:
    lines = []
    for name, member in owner.all_members.items():
        is_own = not member.inherited or member.docstring
        if (
            is_own
            and not name.startswith("_")
            and not (owner.name.endswith("Error") and name == "copy")
        ):
            label = signature(name, member) if member.is_function else f"`{name}`"
            first, *rest = prose(member) or [""]
            lines.append(f"- {label}: {one_line(first)}".removesuffix(": "))
            lines += [f"    {one_line(each)}" for each in rest]
    return lines


def parts_of(path: str, package: griffe.Module) -> list[str]:
    """What users meet through a public name, though no module exports it."""
    blocks = []
    if path == "kcache.Statistics":
        for part in STATISTICS:
            owner = package[f"transport.{part}"]
            blocks += [f"#### {owner.name}", *prose(owner), "\n".join(members_of(owner))]
    if path == "kcache.metrics.Collector":
        metrics = ast.literal_eval(str(package["metrics.names.HELP"].value))
        rows = [f"| `{name}` | {text} |" for name, text in metrics.items()]
        blocks.append("\n".join(["| Metric | Meaning |", "|---|---|", *rows]))
    return blocks


def page(package: griffe.Module) -> str:
    blocks, seen = [HEAD.strip()], {}
    for module in (package, *(package[name] for name in MODULES)):
        blocks += [f"## {module.path}", *prose(module)[:1]]
        for name in sorted(map(str, module.exports or ())):
            thing = module[name].final_target if module[name].is_alias else module[name]
            path = f"{module.path}.{name}"
            if seen.setdefault(thing.path, path) != path:
                blocks.append(f"- `{name}` is `{seen[thing.path]}`.")
                continue
            blocks.append(f"### {path}")
            if thing.is_attribute and ".kubernetes." in path:
                blocks.append(f"The blocking form of `{path.replace('.kubernetes', '')}`.")
            called = thing.all_members.get("__init__") if thing.is_class else thing
            if called is not None and called.is_function:
                blocks.append(signature(name, called))
            blocks += prose(thing)
            if thing.is_class and (members := members_of(thing)):
                blocks += ["Members:", "\n".join(members)]
            blocks += parts_of(path, package)
    text = re.sub(r"(?m)^(- .*)\n\n(?=- )", r"\1\n", "\n\n".join(blocks))
    return re.sub(r"\n\nPYTEST_DONT_REWRITE.*", "", text)


if __name__ == "__main__":
    root = Path(__file__).parents[1]
    print(
        page(
            griffe.load(
                "kcache",
                search_paths=[root],
                resolve_aliases=True,
                resolve_external=False,
                allow_inspection=False,
            )
        )
    )
