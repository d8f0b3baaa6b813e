"""Changes a method of a library's class in a way that can be undone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: type, name: str, change: Callable[..., Any]) -> Callable[[], None]:
    """Have `change` stand in for a method, until the returned function is called.

    `change` takes the stock function, and then that function's own arguments. The class itself is
    edited, so this covers its subclasses and the instances that exist already.
    """
    stock = getattr(owner, name)
    current = functools.partial(change, stock)

    def plain_wrapper(*arguments: Any, **options: Any) -> Any:
        return current(*arguments, **options)

    async def async_wrapper(*arguments: Any, **options: Any) -> Any:
        return await current(*arguments, **options)

    def undo() -> None:
        nonlocal current
        current = stock
        # If someone has wrapped it in turn it must stay, and from now on it only passes calls on.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, stock)

    # `unittest.mock` and tracing libraries look at which kind of function it is.
    is_async = inspect.iscoroutinefunction(stock)
    wrapper = functools.wraps(stock)(async_wrapper if is_async else plain_wrapper)
    setattr(owner, name, wrapper)
    return undo
