"""Checks a history against guarantees 2 to 5, "Same stream" and "One snapshot".

Each call that ends rules out the states of an object that are certainly older than what it told.
A call is right if the object had some state that explains it, which no call had ruled out before
it began, and which was still the object's state `max_staleness` before it began. Nothing is asked
of the order between different objects, except within one list or one watch.

A list that lacks an object tells the program less if it was never shown the state that matched: it
must not be shown that state later, but it cannot notice that another list lacks the object too.
"""

import itertools
import math
from collections import defaultdict

# A watch may lag by this much more than `max_staleness`. Beyond that it has stopped unnoticed.
_SECONDS_TO_RECONNECT = 20


def violations(history):
    """A short counterexample for each call, watch or handler that broke a guarantee."""
    return list(Checker(history).run())


class Checker:
    """Goes through a history in the order of time."""

    def __init__(self, history):
        self.history, self.log = history, history.log
        self.ruled_out = defaultdict(dict)
        """By object and the version that began a state: the first call that ruled it out."""
        self.unlisted = defaultdict(dict)
        """The same way: the first list that lacked a state which the program was never shown."""
        self.shown = {}
        """When the program was first shown each state."""
        self.possible = defaultdict(dict)
        """The same way: the states that are not ruled out, up to the newest that a call showed."""

    def run(self):
        # Taken by their ends, all calls that ended before one began have been dealt with by then.
        steps = [(call, self.check_call) for call in self.history.calls]
        for watch in self.history.watches:
            steps += [(call, self.learn) for call in watch.as_calls()] + [(watch, self.check_watch)]
        for each, step in sorted(steps, key=lambda step: step[0].end):
            yield from itertools.islice(step(each) or (), 1)
        for query, events in self.history.handled.items():
            yield from itertools.islice(self.check_handler(query, events), 1)

    def check_call(self, call):
        if call.items is not None:
            yield from self.check_snapshot(call)
        if call.not_older_than is not None:
            if call.version < call.not_older_than:
                yield _lines(f"A list is older than v{call.not_older_than}", self.describe(call))
            self.learn(call)
            return
        age = 0 if call.latest else self.history.max_staleness
        oldest = max(self.log.certain_by(call.start - age), call.version or 0)
        newest = (self.log.certain_by if call.abandoned else self.log.possible_by)(call.end)
        for key in call.keys or self.log.keys:
            explanations = (
                version
                for version, state in self.log.states(key, oldest, newest)
                if call.fits(key, state)
                and not self.ruled_out_by(key, version, call.start, is_shown=call.shows(state))
            )
            if (version := next(explanations, None)) is not None:
                self.rule_out(key, version, call)
            elif not call.doubtful:
                yield self.explain(key, call, oldest, newest)

    def learn(self, call):
        """What this call showed was allowed to be old, but no later read may be older."""
        for key in call.keys or self.log.keys:
            self.rule_out(key, call.version, call)

    def ruled_out_by(self, key, version, moment, *, is_shown):
        calls = self.ruled_out[key].get(version), is_shown and self.unlisted[key].get(version)
        return next((call for call in calls if call and call.end < moment), None)

    def rule_out(self, key, version, call):
        """Older states that look the same to this call stay, as the program cannot tell."""
        possible = self.possible[key]
        if version > (newest := max(possible, default=0)):
            possible.update(self.log.states(key, newest, version))
        for older, state in list(possible.items()):
            if call.shows(state):
                self.shown.setdefault(state, call.end)
            elif older >= version or call.fits(key, state):
                continue
            elif call.lacks(key) and self.shown.get(state, math.inf) > call.start:
                self.unlisted[key].setdefault(older, call)
            else:
                self.ruled_out[key].setdefault(older, call)
                del possible[older]

    def check_snapshot(self, call):
        expected = self.log.snapshot(call.subject, call.version)
        if call.items != expected:
            yield _lines(
                f"A list is not the server's state at its version, v{call.version}",
                self.describe(call),
                *(f"only in the list: {s.key} {s}" for s in call.items if s not in expected),
                *(f"only on the server: {s.key} {s}" for s in expected if s not in call.items),
                f"order: {' '.join(str(state.key) for state in call.items)}",
            )

    def check_watch(self, watch):
        if watch.version:
            starts = [(watch.version, [])]
        else:
            age = math.inf if watch.version == 0 else self.history.max_staleness
            oldest = self.log.certain_by(watch.start - age)
            starts = [
                (version, self.log.snapshot(watch.query, version))
                for version in self.log.versions(oldest, self.log.possible_by(watch.end))
            ]
        differences = [self.first_difference(watch, *start) for start in starts]
        begins = [start for start, wrong in zip(starts, differences, strict=True) if not wrong]
        title = f"{self.span(watch)}  watch {watch.query} from {watch.version}"
        if not begins:
            place, expected = max(differences, key=lambda difference: difference[0])
            yield _lines(
                "A watch differs from the server's stream",
                title,
                *(f"got {event}" for event in watch.events[max(place - 2, 0) : place + 1]),
                f"where the server sends {expected}",
            )
        elif watch.version is None:
            objections = [self.objection(watch, version) for version, _ in begins]
            if all(objections):
                key, call = objections[-1]
                title += f" -> the state at v{begins[-1][0]}"
                yield _lines(f"A watch began with an old {key}", self.describe(call, key), title)

    def first_difference(self, watch, version, initial):
        """The place of the first wrong event, and the right one, if the stream began there."""
        unsent, stream = set(initial), self.log.stream(watch.query, version)
        expected, promised = next(stream, None), 0
        for place, event in enumerate(watch.events):
            if unsent:
                if event.type != "ADDED" or event.state not in unsent:
                    return place, f"ADDED {min(unsent).key} {min(unsent)}"
                unsent.remove(event.state)
            elif event.type == "BOOKMARK":
                if expected and expected.version <= event.version:
                    return place, expected
                if event.version < promised:
                    return place, f"no bookmark below v{promised}"
            elif event != expected:
                return place, expected or "nothing"
            else:
                expected, promised = next(stream, None), event.version
        overdue = watch.end - self.history.max_staleness - _SECONDS_TO_RECONNECT
        if expected and overdue > watch.start and expected.version <= self.log.certain_by(overdue):
            return len(watch.events), expected

    def objection(self, watch, version):
        """An object whose state at that version was ruled out, and looks like no later one."""
        newest = self.log.possible_by(watch.end)
        for key in self.log.keys:
            shown = watch.query.view(self.log.state(key, version))
            calls = [
                self.ruled_out_by(key, began, watch.start, is_shown=shown is not None)
                for began, state in self.log.states(key, version, newest)
                if watch.query.view(state) == shown
            ]
            if all(calls):
                return key, calls[-1]

    def check_handler(self, query, events):
        replayed, reached = {}, defaultdict(int)
        for event in events:
            state, key = event.state, event.state.key
            before = replayed.pop(key, None)
            is_right = (before is None) if event.type == "ADDED" else before is not None
            is_right &= before is None or before.uid == state.uid
            if event.type != "DELETED":
                # A long-lived cache may begin a run with states from before the log.
                if state.version > self.log.first_version:
                    is_right &= state == query.view(self.log.state(key, state.version))
                is_right &= state.version >= reached[key]
                replayed[key], reached[key] = state, state.version
            if not is_right:
                yield _lines("A handler got an impossible event", f"after {before}", f"got {event}")
        final = set(self.log.snapshot(query, self.log.last_version))
        if wrong := final ^ set(replayed.values()):
            yield _lines(
                "A handler's events do not add up to the server's last state",
                *(f"only {'the server' if s in final else 'it'} has {s.key} {s}" for s in wrong),
            )

    def explain(self, key, call, oldest, newest):
        fitting = [v for v, state in self.log.states(key, 0, newest) if call.fits(key, state)]
        if not fitting:
            return _lines(f"{key} never had a state that explains", self.describe(call, key))
        earlier = self.ruled_out_by(key, fitting[-1], call.start, is_shown=True)
        too_old = "the server's own answer" if call.latest else "max_staleness allows"
        states = self.log.states(key, fitting[-1], max(oldest, newest))
        seen = {change.version: change.not_after for change in self.log.changes}
        return _lines(
            f"{key} went backwards" if earlier else f"{key} is older than {too_old}",
            *([self.describe(earlier, key)] if earlier else []),
            self.describe(call, key),
            "on the server:",
            *(
                f"  by {seen.get(version, self.history.start) - self.history.start:.3f}  "
                f"{state or f'v{version}, gone'}"
                for version, state in itertools.islice(states, 6 if earlier else 2)
            ),
        )

    def describe(self, call, key=None):
        outcome = call.outcome
        if call.items is not None and key:
            state = next((state for state in call.items if state.key == key), None)
            outcome += ": " + (f"{key} {state}" if state else f"no {key}")
        return f"{self.span(call)}  {call.verb} {call.subject} -> {outcome}"

    def span(self, call):
        return f"{call.start - self.history.start:.3f}-{call.end - self.history.start:.3f}"


def _lines(*lines):
    return "\n  ".join(lines)
