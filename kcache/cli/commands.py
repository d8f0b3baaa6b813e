"""Turns the command's flags into calls of a Drainer."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from datetime import timedelta
from typing import Any

import durationpy

import kcache
from kcache.cli.live import showing_progress
from kcache.cli.output import Output
from kcache.config.plugin import restricting_plugins
from kcache.drain import Drainer, DrainRule
from kcache.drain.drainer import REPLACEMENT_TIMEOUT

# kubectl waits for ever, but then a node that cannot be drained would keep its turn for ever.
_ROLLING_TIMEOUT = 1800.0
# Proving a cache fresh costs requests, and a drain does not depend on it: the server judges each
# eviction, and confirms that a node is empty.
_MAX_STALENESS = 300
# kubectl sets no limit, and a login may wait for a person with a browser.
_PLUGIN_TIMEOUT = 3600.0
# Where kubectl would not wait, neither does a drain without --max-concurrent.
_AS_KUBECTL = {"timeout": math.inf, "replacement_timeout": 0, "reattach_timeout": 0}


async def run(arguments: Namespace, output: Output) -> None:
    with restricting_plugins(arguments.preferences.plugins):
        configuration = await kcache.load_configuration(
            **_cluster_options(arguments), plugin_timeout=_PLUGIN_TIMEOUT
        )
    async with kcache.ApiClient(configuration, **_client_options(arguments)) as api:
        if arguments.disable_compression:
            api.set_default_header("Accept-Encoding", "identity")
        options: dict[str, Any] = {"dry_run": _dry_run(arguments)}
        if arguments.request_timeout:
            options["request_timeout"] = arguments.request_timeout
        if arguments.command == "drain":
            options |= _drain_options(arguments)
        drainer = Drainer(
            api, **options, on_event=output.event, on_server_warning=output.server_warning
        )
        nodes = await drainer.find_nodes(*arguments.nodes, label_selector=arguments.selector)
        output.expect(nodes)
        if not nodes:
            output.complain(f"No node matches {arguments.selector}")
        elif arguments.command == "uncordon":
            for node in nodes:
                output.cordon(node, cordoned=False, changed=await drainer.uncordon(node))
        elif arguments.command == "cordon":
            await _cordon(drainer, nodes, output)
        else:
            if arguments.max_concurrent and len(nodes) > arguments.max_concurrent:
                output.complain(_plan(len(nodes), arguments.max_concurrent, options))
            await _drain(drainer, nodes, arguments, output)


async def _cordon(drainer: Drainer, nodes: list[str], output: Output) -> None:
    for node in nodes:
        output.cordon(node, cordoned=True, changed=await drainer.cordon(node))


async def _drain(drainer: Drainer, nodes: list[str], arguments: Namespace, output: Output) -> None:
    output.is_drain = True
    max_failed = arguments.max_failed
    async with showing_progress(drainer, output):
        if arguments.max_concurrent is None:
            await _cordon(drainer, nodes, output)
        elif max_failed is None:
            max_failed = 0
        outcomes = await drainer.drain_many(
            nodes, max_concurrent=arguments.max_concurrent or 1, max_failed=max_failed
        )
    output.outcomes(outcomes)


def _client_options(arguments: Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {"max_staleness": _MAX_STALENESS}
    if (folder := arguments.cache_dir) is not None:
        options["discovery_cache"] = os.path.join(folder, "kcache") if folder else None
    return options


def _cluster_options(arguments: Namespace) -> dict[str, Any]:
    options = {
        "kubeconfig": arguments.kubeconfig,
        "context": arguments.context,
        "cluster": arguments.cluster,
        "user": arguments.user,
        "server": arguments.server,
        "certificate_authority": arguments.certificate_authority,
        "insecure_skip_tls_verify": arguments.insecure_skip_tls_verify,
        "tls_server_name": arguments.tls_server_name,
        "client_certificate": arguments.client_certificate,
        "client_key": arguments.client_key,
        "token": arguments.token,
        "impersonate_user": arguments.as_user,
        "impersonate_groups": arguments.as_group,
        "impersonate_uid": arguments.as_uid,
    }
    # To kubectl, a flag with an empty value is not set.
    return {name: value for name, value in options.items() if value}


def _dry_run(arguments: Namespace) -> bool | str:
    return "server" if arguments.dry_run == "server" else arguments.dry_run is not None


def _drain_options(arguments: Namespace) -> dict[str, Any]:
    timeouts = {
        "timeout": math.inf if arguments.timeout == 0 else arguments.timeout,
        "replacement_timeout": arguments.replacement_timeout,
        "detach_timeout": arguments.detach_timeout,
        "reattach_timeout": arguments.reattach_timeout,
    }
    grace, skip_after = arguments.grace_period, arguments.skip_wait_for_delete_timeout
    return {
        **({"timeout": _ROLLING_TIMEOUT} if arguments.max_concurrent else _AS_KUBECTL),
        **{name: seconds for name, seconds in timeouts.items() if seconds is not None},
        "pod_selector": arguments.pod_selector,
        "grace_period": grace if grace >= 0 else None,
        "skip_terminating_after": skip_after if skip_after > 0 else None,
        "allow_empty_dir": arguments.delete_emptydir_data,
        "allow_unmanaged": arguments.force,
        "skip_daemon_sets": arguments.ignore_daemonsets,
        "disable_eviction": arguments.disable_eviction,
        "check_daemon_sets": True,
        "rules": [
            *(DrainRule("skip", label_selector=each) for each in arguments.skip_pods),
            *(DrainRule("wait", label_selector=each) for each in arguments.wait_for_pods),
            *(DrainRule(order=-1, label_selector=each) for each in arguments.evict_first),
            *(DrainRule(order=1, label_selector=each) for each in arguments.evict_last),
        ],
    }


def _plan(nodes: int, at_a_time: int, options: dict[str, Any]) -> str:
    to_leave = _duration(options["timeout"])
    plan = (
        f"Draining {nodes} nodes, {at_a_time} at a time. Each has {to_leave} for its pods to leave"
    )
    default = min(REPLACEMENT_TIMEOUT, options["timeout"])
    if not (to_replace := options.get("replacement_timeout", default)):
        return f"{plan}, and their replacements are not waited for."
    return f"{plan}, then {_duration(to_replace)} for their workloads to be whole."


def _duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "unlimited time"
    return str(durationpy.to_str(timedelta(seconds=seconds)))
