"""The CustomResourceDefinition that a class gives, and the classes that give none."""

import dataclasses
import datetime
import decimal
import enum
import re
import subprocess
import sys
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic
import pytest
from kubernetes_asyncio import client
from pydantic import Field

import kcache
from tests.typed.support import model, resource

INTEGER = {"type": "integer", "format": "int64"}
STRING = {"type": "string"}
ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Spec(kcache.Model):
    """What to run."""

    image_name: str
    """With its tag."""
    replicas: int = Field(1, ge=0, description="How many.")


class Status(kcache.Model):
    since: datetime.datetime | None = None


class WebApp(
    kcache.CustomResource,
    group="example.com",
    version="v1",
    short_names=["wa"],
    columns={"Replicas": ".spec.replicas", "Since": ".status.since"},
):
    """A web application."""

    spec: Spec
    status: Status | None = None


class Tree(kcache.Model):
    branches: "list[Tree]"


def schema_of(kind):
    return kind.crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


def test_a_class_gives_its_whole_definition():
    spec = {
        "imageName": STRING | {"description": "With its tag."},
        "replicas": INTEGER | {"minimum": 0, "default": 1, "description": "How many."},
    }
    status = {"since": STRING | {"format": "date-time"}}
    properties = {
        "apiVersion": STRING,
        "kind": STRING,
        "metadata": {"type": "object"},
        "spec": {"type": "object", "properties": spec, "required": ["imageName"]}
        | {"description": "What to run."},
        "status": {"type": "object", "properties": status},
    }
    schema = {"type": "object", "properties": properties, "required": ["spec"]}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": "Replicas", "type": "integer", "jsonPath": ".spec.replicas"},
            {"name": "Since", "type": "date", "jsonPath": ".status.since"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {"openAPIV3Schema": schema | {"description": "A web application."}},
    }
    names = {"kind": "WebApp", "plural": "webapps", "singular": "webapp", "shortNames": ["wa"]}
    WebApp.crd()["spec"]["names"].clear()
    assert WebApp.crd() == {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "webapps.example.com"},
        "spec": {"group": "example.com", "names": names, "scope": "Namespaced"}
        | {"versions": [version]},
    }
    assert Spec.model_fields["replicas"].annotation is int


@pytest.mark.parametrize(
    ("field", "schema"),
    [
        (Colour, STRING | {"enum": ["red", "blue"]}),
        ((Colour, Colour.RED), STRING | {"enum": ["red", "blue"], "default": "red"}),
        (Literal["a"] | Literal["b"], STRING | {"enum": ["a", "b"]}),
        (Colour | None, STRING | {"nullable": True, "allOf": [{"enum": ["red", "blue"]}]}),
        (int | str, {"x-kubernetes-int-or-string": True}),
        (int | float, {"type": "number"}),
        ((int | None, 5), INTEGER | {"nullable": True, "default": 5}),
        (Annotated[int, Field(gt=0)], INTEGER | {"minimum": 0, "exclusiveMinimum": True}),
        (Any, ANYTHING | {"nullable": True}),
        (dict[str, Any], ANYTHING | {"type": "object"}),
        (dict[str, str], {"type": "object", "additionalProperties": STRING}),
        (set[str], {"type": "array", "items": STRING, "x-kubernetes-list-type": "set"}),
        (tuple[str, ...], {"type": "array", "items": STRING}),
        (pydantic.Base64Bytes, STRING | {"format": "byte"}),
        (datetime.timedelta, STRING),
        ((str, Field(default_factory=lambda: "a")), STRING | {"default": "a"}),
        ((str, Field(default_factory=lambda: uuid.uuid4().hex)), STRING),
        ((datetime.date, Field(default_factory=datetime.date.today)), STRING | {"format": "date"}),
        (
            (str, Field(json_schema_extra={"x-kubernetes-validations": [{"rule": "true"}]})),
            STRING | {"x-kubernetes-validations": [{"rule": "true"}]},
        ),
    ],
)
def test_types_are_said_in_the_server_s_words(field, schema):
    assert schema_of(resource(spec=field))["properties"]["spec"] == schema


@pytest.mark.parametrize(
    ("field", "why"),
    [
        (Tree, "Tree contains itself"),
        (pydantic.create_model("Plain", a=(int, 1)), "lose the fields that Plain does not know"),
        (dataclasses.make_dataclass("Data", [("a", int)]), "lose the fields that Data"),
        (Spec | Status, "only unions"),
        (str | list[str], "only unions"),
        (decimal.Decimal, "only unions"),
        (Literal["a", 1], "one type"),
        (tuple[int, str], "one type"),
        (dict[int, str], "plain strings"),
        (dict[Colour, str], "plain strings"),
        (frozenset[tuple[int, ...]], "a set can hold only"),
        (Callable[[], None], "no JSON form"),
        (subprocess.Popen, "no JSON form"),
        (None, "only be None"),
        (pydantic.SecretStr, "asterisks"),
        ((int, Field(-1, ge=0)), "default is not valid"),
        ((str, None), "default is not valid"),
        ((str, Field(pattern=re.compile("(?=a)"))), "look around"),
        ((str, Field(json_schema_extra={"not": {}})), "cannot say 'not'"),
    ],
)
def test_what_has_no_structural_schema_is_refused_by_its_path(field, why):
    with pytest.raises(TypeError, match=rf"Widget\.spec\.oddOne\S* has no structural .*{why}"):
        resource(spec=model("Spec", odd_one=field))


@pytest.mark.parametrize(
    ("options", "fields", "why"),
    [
        ({"group": "example"}, {}, "a domain name"),
        ({"version": None}, {}, "needs a group and a version"),
        ({"version": "V1"}, {}, "version must be"),
        ({"kind": "My_Widget"}, {}, "letters and digits"),
        ({"scope": "cluster"}, {}, "'Namespaced' or 'Cluster'"),
        ({"short_names": "wd"}, {}, "are lists"),
        ({"plurl": "widgets"}, {}, "plurl"),
        ({"columns": {"Image": ".spec.image_name"}}, {"spec": Spec}, "no field '.spec.image_name'"),
        ({"columns": {"Image": "spec.imageName"}}, {"spec": Spec}, "write a JSONPath"),
        ({}, {"status": Status}, "status needs a default"),
        ({}, {"spec": (str, Field(serialization_alias="x"))}, "different names"),
        ({}, {"spec": client.V1JSONSchemaProps}, "contains itself"),
    ],
)
def test_other_mistakes_are_named_when_the_class_is_defined(options, fields, why):
    with pytest.raises((TypeError, ValueError), match=why):
        resource(options, **fields)


@pytest.mark.parametrize(
    ("kind", "plural"), [("Policy", "policies"), ("Gateway", "gateways"), ("Box", "boxes")]
)
def test_plurals_are_regular(kind, plural):
    assert resource({"kind": kind}).crd()["spec"]["names"]["plural"] == plural


def test_a_base_is_no_resource_and_a_subclass_is_the_same_one():
    base = model("Base", kcache.CustomResource, spec=Spec)
    for use in base.crd, lambda: base(spec={"imageName": "a"}):
        with pytest.raises(TypeError, match="only a base"):
            use()
    assert model("Mine", WebApp)(spec={"imageName": "a"}).kind == "WebApp"


def test_the_rest_of_kcache_needs_no_pydantic():
    code = """if True:
        import sys
        sys.modules["pydantic"] = None
        from kcache import *
        import kcache.controller, kcache.testing.server
        kcache.Model"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "line 6" in done.stderr
    assert "`typed` extra" in done.stderr
