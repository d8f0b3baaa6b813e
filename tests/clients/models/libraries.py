"""The client libraries whose models kcache decodes, each with its stock decoding and encoding."""

import importlib
import importlib.util
import json
from types import SimpleNamespace

from kcache.clients.models import codec_for
from kcache.clients.models.complete import CompleteModels
from kcache.objects.compression import Compressor
from kcache.objects.packing import Packer
from kcache.objects.resources import Resource

NAMES = ["kubernetes_asyncio", "kubernetes"]
if importlib.util.find_spec("kubernetes.aio"):
    NAMES.append("kubernetes.aio")

PODS = Resource(
    group="", version="v1", plural="pods", kind="Pod", namespaced=True, verbs=frozenset()
)


class Library:
    """One library's `client` module, and the ways to make its models."""

    def __init__(self, name):
        self.client = importlib.import_module(f"{name}.client")
        self.codec = codec_for(self.client)
        self.is_pydantic = hasattr(self.client.V1Pod, "model_fields")
        # Never initialised: decoding needs no connections, nor the loop that those would need.
        self._api = object.__new__(self.client.ApiClient)
        self._api.configuration = self.client.Configuration()

    def stock(self, document, type_name="V1Pod"):
        text = json.dumps(document)
        if self.is_pydantic:
            return self._api.deserialize(text, type_name, "application/json")
        return self._api.deserialize(SimpleNamespace(data=text), type_name)

    def decoded(self, document, type_name="V1Pod"):
        return self.codec.decode(type_name, json.dumps(document).encode())

    def complete(self, document, type_name="V1Pod"):
        options = {} if self.is_pydantic else {"local_vars_configuration": self._api.configuration}
        return CompleteModels(self.codec).decode(type_name, json.dumps(document), options)

    def unpacked(self, packed, model=None):
        return self.codec.unpack(model or self.client.V1Pod, packed, as_sent=True)

    def stored(self, document):
        return self.unpacked(pack(document))

    def body(self, model):
        return self._api.sanitize_for_serialization(model)


def pack(document, resource=PODS):
    packer, text = Packer(resource, Compressor()), json.dumps(document).encode()
    return packer.pack(packer.header(text), text)
