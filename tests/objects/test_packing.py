import json

from kcache.objects.compression import Compressor
from kcache.objects.packing import Packer
from tests import population
from tests.clients.models.libraries import PODS


def test_an_odd_first_object_does_not_spoil_compression():
    compressor = Compressor()
    documents = [b'{"tiny":1}', *(json.dumps(population.pod(n, 9, 9)).encode() for n in range(300))]
    stored = [compressor.compress(document) for document in documents]
    assert [dictionary.decompress(data) for data, dictionary in stored] == documents
    assert sum(len(data) for data, _ in stored) < sum(map(len, documents)) / 8


def test_kind_is_added_and_removed_whatever_the_layout():
    packer = Packer(PODS, Compressor())
    for item in (b'{"metadata":{"name":"a"}}', b'{ "spec": {}, "metadata": {"name": "a"} }'):
        typed = packer.typed(item)
        assert json.loads(typed) == json.loads(item) | {"kind": "Pod", "apiVersion": "v1"}
        assert json.loads(packer.untyped(typed)) == json.loads(item)
