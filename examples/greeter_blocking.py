"""The operator of greeter.py on the official, synchronous client."""

from kubernetes import config
from kubernetes.client import V1Deployment

from examples.greeter import Greeting, Status, say_goodbye, server_for
from kcache.kubernetes import ApiClient
from kcache.kubernetes import controller as kc


def greeter(api: ApiClient) -> kc.Controller[Greeting]:
    def reconcile(key: kc.Key) -> None:
        greeting = controller.read(key)
        if not greeting or kc.finalize(api, greeting, "example.com/goodbye", say_goodbye):
            return
        kc.apply(api, server_for(greeting), field_manager="greeter", owner=greeting)
        server = kc.read(api, V1Deployment, key.name, key.namespace)
        up = bool(server and server.status and server.status.available_replicas)
        ready = kc.make_condition(greeting, "Ready", up, "Serving" if up else "Starting")
        kc.apply_status(api, greeting, Status(conditions=[ready]), field_manager="greeter")

    controller = kc.Controller(api, Greeting, reconcile)
    return controller.owns(V1Deployment)


if __name__ == "__main__":
    config.load_config()  # type: ignore[no-untyped-call]
    with ApiClient() as api:
        election = kc.LeaderElection(api, "greeter", namespace="default")
        kc.run_controllers(greeter(api), election=election)
