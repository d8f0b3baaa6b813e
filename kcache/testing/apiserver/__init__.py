"""A model of kube-apiserver. It runs on one event loop and knows nothing of sockets."""
