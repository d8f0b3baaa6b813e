"""Custom resources as pydantic classes. These names are also attributes of `kcache`."""

try:
    import pydantic  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Typed custom resources need kcache's `typed` extra, which brings pydantic.")
    raise

from kcache.typed.model import Model
from kcache.typed.resource import Condition, CustomResource, ObjectMeta, OwnerReference

__all__ = ["Condition", "CustomResource", "Model", "ObjectMeta", "OwnerReference"]
