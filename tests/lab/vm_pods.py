"""Pods that choose an SSH login."""

from tests.lab.cluster import unique
from tests.lab.pods import Pod, pod_manifest


def choosing(credential=None, user=None, secret=None):
    """A pod's annotations."""
    values = {"credential": credential, "user": user, "secret": secret}
    return {f"nodecred/ssh-{key}": value for key, value in values.items() if value is not None}


def secret_volume(name):
    """For a pod's `spec`."""
    return {"volumes": [{"name": "login", "secret": {"secretName": name}}]}


def put_secret(cluster, namespace, name, **data):
    path, body = f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": name}, "stringData": data}
    cluster.api(*(("PUT", f"{path}/{name}") if cluster.get(f"{path}/{name}") else ("POST", path)), body)
    return name


def bind_pod(cluster, node_name, namespace, annotations=None, name=None, **options):
    """A pod on the API server alone, as one of a VM kubelet's is to the daemon."""
    manifest = pod_manifest(name or unique("vm"), node_name, namespace=namespace, annotations=annotations, **options)
    return Pod(cluster.api("POST", f"/api/v1/namespaces/{namespace}/pods", manifest))


def login_of(daemon, pod):
    with daemon.client() as client:
        return client.pod_login(pod.namespace, pod.name)
