"""Replicas of the server behind one address, on Ray Serve. It needs `fulmen[ray]`.

cluster:   builds the application, and runs it on a local Ray or a cluster
gateway:   takes the HTTP requests, and names each one's conversation for Ray's router
replica:   runs one `fulmen serve`
"""

from fulmen.ray.cluster import build_app

__all__ = ["build_app"]
