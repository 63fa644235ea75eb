"""Two clusters, and a secret sync between them with exactly the shipped rights."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor

import yaml

from tests.lab.cluster import Cluster, unique
from tests.lab.processes import wait_for
from tests.lab.product import DEPLOY, Daemon

EMAIL = "eso-creds-refresher@project.iam.gserviceaccount.com"
SYNC_USER = "system:serviceaccount:nodecred:nodecred-sync"
READER, WRITER = "eso-reader", "eso-writer"


def manifests(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


@contextlib.contextmanager
def two_clusters(folder, provisioner_flags=(), **options):
    provisioner = Cluster(folder / "provisioner", api_flags=provisioner_flags, **options)
    workload = Cluster(folder / "workload", **options)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        list(pool.map(stack.enter_context, (provisioner, workload)))
        yield Pair(provisioner, workload)


class Pair:
    def __init__(self, provisioner, workload):
        self.provisioner, self.workload = provisioner, workload
        workload.apply(*manifests("rbac/sync-workload.yaml"))
        role, binding = manifests("rbac/sync-provisioner.yaml")
        provisioner.apply(role, binding)
        # The same role for a login that needs no Google.
        self.provisioner_user = "system:serviceaccount:default:sync"
        subject = {"kind": "ServiceAccount", "namespace": "default", "name": "sync"}
        provisioner.apply({**binding, "metadata": {"name": "lab-sync"}, "subjects": [subject]})
        self.clusters = {
            "provisioner": {"kubeconfig": provisioner.kubeconfig_for("default", "sync")},
            "workload": {"kubeconfig": workload.kubeconfig_for("nodecred", "nodecred-sync")},
        }


class Team:
    """Accounts under a label of their own, so that tests can share the clusters."""

    def __init__(self, pair):
        self.pair, self.provisioner, self.workload = pair, pair.provisioner, pair.workload
        self.name = unique("team")

    def sync(self, **keys):
        return {"from_cluster": "provisioner", "to_cluster": "workload", "selector": f"team={self.name}", **keys}

    def daemon(self, folder, **keys):
        return Daemon(folder, clusters=self.pair.clusters, secret_syncs=[self.sync(**keys)])

    def account(self, namespace=None, name=READER, *, in_workload=True, labels=None):
        """Makes it, with its namespace. Gives the namespace."""
        namespace = namespace or unique(self.name)
        for cluster in (self.provisioner, self.workload)[: 1 + in_workload]:
            cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        body = {"metadata": {"name": name, "labels": {"team": self.name}}}
        self.provisioner.api("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", body)
        return namespace

    def secret(self, namespace, name=READER):
        return self.workload.get(secret_path(namespace, name))

    def token(self, namespace, name=READER):
        secret = self.secret(namespace, name)
        return secret and base64.b64decode(secret.get("data", {}).get("token", "")).decode()

    def wait_token(self, namespace, name=READER, other_than=None):
        """One that the provisioner takes for that account."""

        def good():
            token = self.token(namespace, name)
            return token and token != other_than and self.holder(token) == f"{namespace}:{name}" and token

        return wait_for(good, f"a good token in {namespace}/{name}", 60)

    def holder(self, token):
        review = self.provisioner.api("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}})
        return review["status"]["user"].get("username", "").removeprefix("system:serviceaccount:")

    def wait_event(self, namespace, reason):
        path = f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason={reason}"
        return wait_for(lambda: self.workload.get(path)["items"], f"a {reason} Event", 60)[0]


def secret_path(namespace, name=READER):
    return f"/api/v1/namespaces/{namespace}/secrets/{name}"


def account_path(namespace, name=READER):
    return f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}"
