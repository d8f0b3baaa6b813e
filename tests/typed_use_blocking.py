"""What a user's type checker must see of the blocking calls. `make lint` runs mypy on this."""

from typing import assert_type

from kubernetes.client import V1Pod

from kcache.kubernetes import ApiClient, drain
from kcache.kubernetes import controller as kc


def use(api: ApiClient, key: kc.Key) -> None:
    assert_type(kc.Controller(api, V1Pod, print, workers=2).owns("secrets").read(key), V1Pod | None)
    assert_type(kc.read(api, V1Pod, "a", "b"), V1Pod | None)
    assert_type(kc.apply(api, V1Pod(), field_manager="me"), V1Pod)
    assert_type(kc.LeaderElection(api, "a").run(lambda: 1), int | None)
    assert_type(drain.Drainer(api).drain("a"), drain.DrainResult)
    assert_type(drain.Drainer(api).cordon("a"), bool)
    kc.apply(api, V1Pod(), manager="me")  # type: ignore[call-arg]
