"""Reads KCACHE when Python starts. `kcache.pth` calls this."""

from __future__ import annotations

import os

from kcache.adapters.install.hook import complain, hook

_started = False


def start() -> None:
    global _started
    if _started:  # Python runs a virtual environment's .pth files twice.
        return
    _started = True
    value = os.environ["KCACHE"]
    names = [name.strip() for name in value.lower().split(",") if name.strip()]
    if names in (["off"], ["0"], ["false"], ["no"]) or not value.strip():
        return
    if not names or not all(map(_could_be_a_resource, names)):
        complain(
            f"KCACHE={value!a} is not 'auto', 'off' or a list of resources such as 'pods,nodes';"
            " running uncached"
        )
        return

    def activate() -> None:
        from kcache.adapters.install import installation

        installation.install_from_environment(names)

    hook.arm(activate)


def _could_be_a_resource(name: str) -> bool:
    plain = name.replace(".", "").replace("-", "")
    is_switch = name in ("true", "yes", "on")
    return name[0].isalpha() and plain.isascii() and plain.isalnum() and not is_switch
