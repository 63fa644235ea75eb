"""The TokenReview webhook by which an API server accepts Google's access tokens, as on GKE."""

import json
from pathlib import Path

import jwt
from aiohttp import web

from tests.lab.clouds.base import StandIn
from tests.lab.clouds.google import USERINFO_EMAIL


class GkeWebhook(StandIn):
    def __init__(self, authority, google, **options):
        super().__init__(authority, **options)
        self.google = google

    def api_server_flags(self, folder):
        """Write the webhook's kubeconfig in FOLDER, and return the kube-apiserver flags that use it."""
        cluster = {"server": f"{self.url}/authenticate", "certificate-authority": str(self.ca_file)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "gke", "cluster": cluster}],
            "users": [{"name": "gke", "user": {}}],
            "contexts": [{"name": "gke", "context": {"cluster": "gke", "user": "gke"}}],
            "current-context": "gke",
        }
        path = Path(folder) / "gke-webhook.kubeconfig"
        path.write_text(json.dumps(kubeconfig))
        return [
            f"--authentication-token-webhook-config-file={path}",
            "--authentication-token-webhook-version=v1",
            # So that a test sees an expired token refused at once.
            "--authentication-token-webhook-cache-ttl=0s",
        ]

    def routes(self):
        return [web.post("/authenticate", self._review)]

    async def _review(self, _request, params):
        review = {"apiVersion": params["apiVersion"], "kind": "TokenReview"}
        try:
            grant = self.google.verify(params["spec"]["token"])
        except jwt.InvalidTokenError:
            return {**review, "status": {"authenticated": False}}
        name = grant.principal
        # Without this scope GKE knows an account only by its number, and bindings to its email do not apply.
        if name in self.google.accounts and USERINFO_EMAIL not in grant.scopes:
            name = self.google.accounts[name].unique_id
        return {**review, "status": {"authenticated": True, "user": {"username": name}}}
