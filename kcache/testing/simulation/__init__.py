"""Stand-ins for the controllers and kubelets of a cluster."""
