"""A cache that is fed by hand, with its barrier. Time is a counter."""

import itertools
import json

from kcache.consistency import Freshness, MaxStaleness, ObservationLog, ReadBarrier
from kcache.consistency.expectations import Absent, Changed, Listed, present
from kcache.informers.store import Store
from kcache.objects.queries import Query
from tests.informers.test_store import PACKER

EVERYTHING = Query()
tick = itertools.count(1).__next__


def at(version, name="a", uid="u", **labels):
    metadata = {"name": name, "namespace": "n", "uid": uid, "resourceVersion": str(version)}
    text = json.dumps({"metadata": metadata | {"labels": labels}}).encode()
    return PACKER.pack(PACKER.header(text), text)


class HandFedCache:
    def __init__(self, log=None, scope=EVERYTHING):
        self.log, self.scope = log or ObservationLog(), scope
        self.freshness = Freshness(MaxStaleness(1000, 1000), lambda: "server")
        self.barrier = ReadBarrier(self, self.freshness, self.log)
        self.log.attach(self)
        self.relist(10, tick())

    def get(self, key):
        return self.store.objects.get(key)

    def select(self, query, keys):
        return self.store.select(query.within(self.scope), keys=keys)

    def can_judge(self, query):
        return self.store.can_judge(query.within(self.scope))

    def relist(self, version, sent, *objects):
        self.store, self.position = Store(), version
        for packed in objects:
            self.store.put(packed)
        self.freshness.listed(sent, "server")
        self.barrier.relisted()

    def arrive(self, packed, *, deleted=False):
        self.store.pop(packed.key) if deleted else self.store.put(packed)
        self.position = int(packed.version)
        self.barrier.changed(packed.key)

    def blocked(self, *up_to):
        self.barrier.update()
        return [key for key, _ in self.barrier.blocking(EVERYTHING, *up_to)]

    def saw(self, packed, sent=None):
        self.log.add(present(packed, tick(), sent or -1))

    def saw_absent(self, sent):
        self.log.add(Absent(key="n/a", namespace="n", sent=sent, learned=tick()))

    def saw_list(self, query, items, version, sent=None):
        times = {"sent": sent or -1, "learned": tick()}
        self.log.add(Listed(namespace=None, query=query, items=items, version=version, **times))

    def lost_a_write(self):
        self.log.add(Changed(key="n/a", namespace="n", learned=tick()))
