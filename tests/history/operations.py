"""The reads, writes and watches of a run, and what the outcome of each says about objects."""

import asyncio
import contextlib
import functools
import time

import kcache
from tests.history.others import any_color, any_traits, from_program, manifest
from tests.history.programs import NO_REPLY
from tests.history.records import COLORS, NODES, Call, Query, State, Watch, new_tag

PAGE_SIZE = 2
# Injected, or the server's own while it restarts or has forgotten a version.
_PASSING_STATUSES = {410, 429, 500, 503, 504}
_LOST_REPLIES = 0.2
_PATIENCE = 0.15


def _absent(state):
    return state is None


def _is_lingering(state):
    return state.grace is not None and bool(state.grace or state.finalizers)


def _deleted(state):
    return state is None or _is_lingering(state)


class Session:
    """The calls of one task or thread of the program, which it records in the history."""

    def __init__(self, program, random, *, gate, history, faults):
        self._program, self._kind, self._random = program, program.setup.kind, random
        self._gate, self._history, self._faults = gate, history, faults
        self._core = program.core_api()
        self._document = self._core.api_client.sanitize_for_serialization

    # Reads.

    async def get(self, key, *, suffix="", live=False):
        start, document = time.monotonic(), None
        try:
            with kcache.live() if live else contextlib.nullcontext():
                document = self._document(await self._call("read", suffix, key.name, key.namespace))
        except Exception as error:
            if self._status(error, 404) != 404:
                return None
        shown = document and State.of(document)
        verb = f"{'live ' * live}get{suffix}"
        fits = lambda _, state: state == shown  # noqa: E731
        self._record(verb, key, start, str(shown or 404), fits, keys=[key], latest=live)
        return document

    async def get_status(self, key):
        await self.get(key, suffix="_status")

    async def live_get(self, key):
        await self.get(key, live=True)

    async def live_status(self, key):
        await self.get(key, suffix="_status", live=True)

    async def list(self, key, *, query=None, live=False, limit=None, not_older_than=None):
        """Returns the list's version and items, or None if it failed."""
        query, start = query or self.query(key), time.monotonic()
        function, options = self._collection(query)
        if not_older_than is not None:
            options["resource_version"] = str(not_older_than)
            options["resource_version_match"] = "NotOlderThan"
        items, versions, page = [], [], {"limit": limit} if limit else {}
        try:
            while True:
                with kcache.live() if live else contextlib.nullcontext():
                    listed = self._document(await self._program.call(function, **options, **page))
                items += map(State.of, listed["items"])
                versions.append(int(listed["metadata"]["resourceVersion"]))
                if not listed["metadata"].get("continue"):
                    break
                page["_continue"] = listed["metadata"]["continue"]
                await asyncio.sleep(self._random.uniform(0, 0.03))
        except Exception as error:
            self._status(error)
            return None
        assert len(set(versions)) == 1, f"the pages of {query} have the versions {versions}"
        shown = {state.key: state for state in items}
        self._record(
            "live " * live + ("pages" if len(versions) > 1 else "list"),
            query,
            start,
            f"{len(items)} at v{versions[0]}",
            lambda key, state: query.view(state) == shown.get(key),
            latest=live,
            version=versions[0],
            items=items,
            not_older_than=not_older_than,
        )
        return versions[0], items

    async def pages(self, key):
        await self.list(key, limit=PAGE_SIZE)

    async def list_not_older(self, key):
        """With a version that the program got from elsewhere, or with 0 for any."""
        await self.list(
            key, not_older_than=self._random.choice([0, self._history.log.last_version])
        )

    async def live_list(self, key):
        await self.list(key, live=True)

    async def live_pages(self, key):
        await self.list(key, live=True, limit=PAGE_SIZE)

    async def watch(self, query, version, seconds, *, until=lambda event: False):
        """Returns the events, and the status of the error that ended them, if any."""
        watch = Watch(query=query, version=version, start=time.monotonic())
        function, options = self._collection(query)
        options |= {"timeout_seconds": seconds}
        options |= {} if version is None else {"resource_version": str(version)}
        if self._random.random() < 0.5 and self._program.reads_bookmarks:
            options["allow_watch_bookmarks"] = True
        status = None

        def take(event):
            watch.events.append(event)
            watch.arrivals.append(time.monotonic())
            return until(event)

        try:
            await self._program.watch(take, function, **options)
        except Exception as error:
            status = self._status(error)
        watch.end = time.monotonic()
        self._history.watches.append(watch)
        return watch.events, status

    def query(self, key):
        """One that may select the object. Only this run's objects have a color."""
        choose = self._random.choice
        labels = choose([None, None, "color=red", "color=blue", *COLORS])
        namespace = choose([key.namespace, key.namespace, None]) if labels else key.namespace
        nodes = [{"node": choose(NODES)}] if self._kind == "pod" else []
        return Query(namespace, labels, **choose([{}, {}, {}, {"name": key.name}, *nodes]))

    # Writes.

    async def create(self, key):
        body = manifest(self._kind, key, **any_traits(self._random))
        effect = _tagged(body["metadata"]["annotations"]["tag"])
        await self._write("create", key, effect, "create", "", key.namespace, body, conflict=bool)

    async def relabel(self, key):
        await self._patch("relabel", key, labels={"color": any_color(self._random)})

    async def remove_finalizer(self, key):
        effect = lambda state: state is None or not state.finalizers  # noqa: E731
        await self._patch("remove the finalizer of", key, effect, finalizers=None)

    async def patch_status(self, key):
        body = {"status": {"message": (tag := new_tag())}}
        where = key.name, key.namespace
        await self._write(
            "patch the status of", key, _tagged(tag), "patch", "_status", *where, body
        )

    async def replace(self, key):
        if body := await self.get(key):
            read = State.of(body)
            body["metadata"]["labels"]["color"] = any_color(self._random)
            body["metadata"]["annotations"]["tag"] = tag = new_tag()
            call = "replace", "", key.name, key.namespace, body
            await self._write("replace", key, _tagged(tag), *call, conflict=lambda s: s != read)

    async def delete(self, key):
        await self._write("delete", key, _deleted, "delete", "", key.name, key.namespace)

    async def delete_now(self, key):
        def effect(state):
            return state is None or (state.grace == 0 and state.finalizers)

        call = "delete", "", key.name, key.namespace
        await self._write("delete at once", key, effect, *call, grace_period_seconds=0)

    async def evict(self, key):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": key.name}}
        call = "create", "_eviction", key.name, key.namespace, body
        await self._write("evict", key, _deleted, *call)

    async def bind(self, key):
        def settled(state):
            return state is None or bool(state.node) or state.grace is not None

        target = {"kind": "Node", "name": self._random.choice(NODES)}
        call = "create", "_binding", key.name, key.namespace
        body = {"metadata": {"name": key.name}, "target": target}
        await self._write(
            f"bind to {target['name']}",
            key,
            settled,
            *call,
            body,
            success=lambda state: bool(state) and state.node == target["name"],
            conflict=settled,
        )

    async def delete_collection(self, key):
        narrow = self._random.choice([{"labels": "color=blue"}, {"name": key.name}])
        query = Query(key.namespace, **narrow)
        effect = lambda state: _deleted(query.view(state))  # noqa: E731
        options = self._collection(query)[1]
        await self._write("delete all of", query, effect, "delete_collection", "", **options)

    async def _patch(self, verb, key, effect=None, **metadata):
        body = {"metadata": metadata | {"annotations": {"tag": (tag := new_tag())}}}
        call = "patch", "", key.name, key.namespace, body
        await self._write(verb, key, effect or _tagged(tag), *call)

    async def _write(
        self, verb, subject, effect, action, suffix, *call, success=None, conflict=None, **options
    ):
        """`effect` holds after it, with or without a reply; the other two after that outcome."""
        send = functools.partial(self._program.call, self._function(action, suffix))
        async with self._gate.writing():
            fault, abandons = None, False
            if self._random.random() < _LOST_REPLIES:
                abandons = self._random.random() < 0.3
                lose = self._faults.hang if abandons else self._faults.disconnect
                fault = lose(applied=True, times=1, where=_write_to(subject, action))
            if abandons:
                send = functools.partial(self._program.abandon, *send.args, after=_PATIENCE)
            start, flags = time.monotonic(), {}
            try:
                with fault or contextlib.nullcontext():
                    reply = await send(*call, **options)
            except Exception as error:
                outcome = self._status(error, 404, 409, *[201] * (suffix == "_binding"))
                fits = {201: success, 404: _absent, 409: conflict}.get(outcome)
                if outcome == "no reply" and fault and fault.hits:
                    fits, flags = effect, {"doubtful": True, "abandoned": abandons}
            else:
                outcome, fits = "done", success or effect
                if action in ("create", "patch", "replace") and suffix in ("", "_status"):
                    outcome = shown = State.of(self._document(reply))
                    # An update that lets a deletion finish answers with a state that is not stored.
                    ends = shown.grace is not None and not _is_lingering(shown)
                    fits = _absent if ends else lambda state: state == shown
        if fits:
            keys = None if isinstance(subject, Query) else [subject]
            claim = str(outcome), lambda _, state: fits(state)
            self._record(verb, subject, start, *claim, keys=keys, latest=True, **flags)

    def _function(self, action, suffix):
        return getattr(self._core, f"{action}_namespaced_{self._kind}{suffix}")

    async def _call(self, action, suffix, *arguments):
        return await self._program.call(self._function(action, suffix), *arguments)

    def _collection(self, query):
        options = {
            "namespace": query.namespace,
            "label_selector": query.labels,
            "field_selector": query.fields,
        }
        everywhere = getattr(self._core, f"list_{self._kind}_for_all_namespaces")
        function = self._function("list", "") if query.namespace else everywhere
        return function, {name: value for name, value in options.items() if value}

    def _status(self, error, *expected):
        """Raises any error that a stock client would not have raised too."""
        if isinstance(error, NO_REPLY):
            return "no reply"
        # The stock clients take the Status that answers a binding for a Binding, and reject it.
        status = 201 if isinstance(error, ValueError) else None
        if isinstance(error, self._program.ApiException):
            status = error.status
        if status == 502 and self._program.setup.way == "proxied":
            return "no reply"
        if status not in {*_PASSING_STATUSES, *expected}:
            raise error
        return status

    def _record(self, verb, subject, start, outcome, fits, **details):
        told = {"verb": verb, "subject": subject, "outcome": outcome, "fits": fits}
        self._history.calls.append(Call(start=start, end=time.monotonic(), **told, **details))


def _tagged(tag):
    return lambda state: bool(state) and tag in state.tags


def _write_to(subject, action):
    def matches(request):
        return (
            from_program(request)
            and request.verb == action.replace("_", "").replace("replace", "update")
            and request.namespace == subject.namespace
            and request.name in (None, subject.name)
        )

    return matches
