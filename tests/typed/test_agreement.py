"""For generated classes and objects, the server takes each CRD and judges as pydantic does."""

import contextlib
import datetime
import enum
import random
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from kubernetes_asyncio import client
from pydantic import Field

import kcache
from kcache.controller.documents import send
from tests.typed.support import collection, defined, model, resource

CLASSES, OBJECTS = 8, 25
NAMES = ["size", "image_name", "from_", "ipv4_range", "a_b_c", "properties", "type", "default"]
NUMBERS = [-1, 0, 1, 2, 3, 4, 6, 10, 2**63 - 1, 2**64, -0.5, 0.5, 2.5]
TEXTS = ["", "a", "ab", "abc", "abcd", "é€😀", "1", "true", "a1", "red", "blue"]
TIMES = ["2024-02-29T12:00:00Z", "2024-01-01T00:00:00+02:00", "2024-01-01T00:00:00", "noon"]
STRAYS = [True, 1, 2.5, "a", [], ["a"], [1], {}, {"a": "a"}]


class Shape(NamedTuple):
    """A type, and a source of JSON values that are of it or just miss."""

    annotation: Any
    value: Callable[[], Any]


class Shapes:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def among(self, values):
        return lambda: self.random.choice(values)

    def some(self, **checks):
        return Field(**{k: v for k, v in checks.items() if self.random.random() < 0.3})

    def scalar(self):
        bounds = self.some(ge=0, gt=self.random.choice([-1, 0, 1]), le=6, lt=10)
        integer = Annotated[int, bounds, self.some(multiple_of=2)]
        text = Annotated[str, self.some(min_length=1, max_length=3, pattern="^[a-z]+[0-9]?$")]
        colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
        return self.random.choice(
            [
                Shape(integer, self.among(NUMBERS)),
                Shape(Annotated[float, bounds], self.among([0, 1, 6, 10, -0.5, 0.5, 2.5])),
                Shape(text, self.among(TEXTS)),
                Shape(bool, self.among([True, False, True, False, 0, "true"])),
                Shape(colour, self.among(["red", "blue", "RED"])),
                Shape(Literal["a", "ab"], self.among(TEXTS[:3])),
                Shape(Literal[2, 3], self.among([2, 3, 4, "2"])),
                Shape(integer | text, self.among([1, 2, 6, 10, 0.5, *TEXTS])),
                Shape(datetime.datetime, self.among(TIMES)),
            ]
        )

    def shape(self, depth):
        kind = self.random.choice("ssslmuoxbnc" if depth else "s")
        if kind == "s":
            return self.scalar()
        if kind == "o":
            return self.model(depth - 1)
        if kind == "x":
            return Shape(self.random.choice([Any, dict[str, Any], list[Any]]), self.among(STRAYS))
        if kind == "u":
            return Shape(set[str], self.among([[], ["a"], ["a", "b"], ["a", "a"], [1]]))
        if kind == "b":
            ports = [{"containerPort": 80}, {"containerPort": 80, "name": "a"}, {"name": "a"}]
            return Shape(client.V1ContainerPort, self.among([*ports, {"containerPort": "80"}]))
        if kind == "c":
            a, b = ({"type": type, "status": "True"} for type in "ab")
            lists = [[], [a], [a, b], [a, a], [{"type": "a", "status": "Yes"}]]
            return Shape(list[kcache.Condition], self.among(lists))
        inner = self.shape(depth - 1)
        if kind == "n":
            return Shape(inner.annotation | None, lambda: self.random.choice([None, inner.value()]))
        lengths, count = self.some(min_length=1, max_length=2), self.among([0, 1, 1, 2, 3])
        if kind == "l":
            annotation = Annotated[list[inner.annotation], lengths]
            return Shape(annotation, lambda: [inner.value() for _ in range(count())])
        annotation = Annotated[dict[str, inner.annotation], lengths]
        return Shape(annotation, lambda: {f"k{n}": inner.value() for n in range(count())})

    def model(self, depth):
        names = self.random.sample(NAMES, self.random.randint(1, 3))
        shapes = {name: self.shape(depth) for name in names}
        kind = model("Part", **{name: self.field(shape) for name, shape in shapes.items()})

        def value():
            return {
                kind.model_fields[name].alias: shape.value() if luck > 0.25 else self.stray(shape)
                for name, shape in shapes.items()
                if (luck := self.random.random()) > 0.2
            }

        return Shape(kind, value)

    def stray(self, shape):
        # pydantic would take a number for a Unix time, which it then sends as text.
        stray = self.random.choice(STRAYS)
        return shape.value() if "datetime" in repr(shape.annotation) else stray

    def field(self, shape):
        luck = self.random.random()
        if luck < 0.3:
            return shape.annotation | None, None
        if luck < 0.6:
            with contextlib.suppress(ValueError):
                holder = model("Holder", it=shape.annotation)
                return shape.annotation, holder(it=shape.value()).it
        return shape.annotation


@pytest.mark.parametrize("seed", [0, 1, 4, 6])
async def test_the_server_and_pydantic_agree(cluster, namespace, seed):
    shapes, verdicts = Shapes(seed), []
    async with kcache.ApiClient(cluster.configuration, discovery_cache=None) as api:

        async def stored(document):
            try:
                return await send(api, "POST", path, document, query={"dryRun": "All"})
            except client.ApiException as error:
                assert error.status == 422, (error.body, document)
                return None

        classes = [
            (shape := shapes.model(3), resource(spec=shape.annotation)) for _ in range(CLASSES)
        ]
        async with contextlib.AsyncExitStack() as stack:
            for _, kind in classes:
                await stack.enter_async_context(defined(api, kind))
            for shape, kind in classes:
                path = collection(kind, namespace)
                head = {"apiVersion": kind.resource_name.rpartition("/")[0], "kind": "Widget"}
                for _ in range(OBJECTS):
                    document = head | {"metadata": {"name": "a"}, "spec": shape.value()}
                    item, accepted = None, await stored(document)
                    with contextlib.suppress(kcache.InvalidObjectError):
                        item = kind.from_dict(document)
                    about = document["spec"], kind.crd()["spec"]["versions"][0]["schema"]
                    assert (item is None) == (accepted is None), about
                    verdicts.append(item is not None)
                    if item is not None:
                        # The server fills in the same defaults, and a write changes nothing.
                        spec = kind.from_dict(accepted).spec.model_dump(mode="json")
                        assert known(item.spec).model_dump(mode="json") == spec, about
                        assert await stored(item.to_dict()) is not None, about
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9


def known(value):
    """Drop the fields that a class does not know, as the server prunes them."""
    if isinstance(value, kcache.Model):
        value.model_extra.clear()
        known(list(vars(value).values()))
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            known(each)
    return value
