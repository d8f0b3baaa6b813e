"""Finds a cluster's configuration as kubectl does, and keeps its credentials fresh."""

from kcache.transport.configuration.kubeconfig import kubeconfig_contexts
from kcache.transport.configuration.loaded import LoadedConfiguration
from kcache.transport.configuration.loading import load_configuration

__all__ = ["LoadedConfiguration", "kubeconfig_contexts", "load_configuration"]
