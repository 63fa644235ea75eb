"""Azure Blob Storage: just enough listing for a real client to show whose token it holds."""

from email.utils import formatdate

import jwt
from aiohttp import web

from tests.lab.clouds.base import StandIn, bearer

AUDIENCE = "https://storage.azure.com"


def _xml(body, status=200, headers=None):
    text = f'<?xml version="1.0" encoding="utf-8"?>{body}'
    return web.Response(text=text, status=status, headers=headers, content_type="application/xml")


def _error(status, code):
    return _xml(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status, {"x-ms-error-code": code})


class BlobStorage(StandIn):
    """One account, at the root of `url`. Its containers are empty."""

    def __init__(self, authority, entra, containers=("lab",), **options):
        super().__init__(authority, **options)
        self.entra = entra
        self.containers = list(containers)
        self.callers = []  # the client ID behind each accepted request

    def routes(self):
        return [web.get("/{container:.*}", self._list)]

    async def _list(self, request, params):
        if not bearer(request):
            return _error(401, "NoAuthenticationInformation")
        try:
            self.callers.append(self.entra.verify(bearer(request), AUDIENCE)["appid"])
        except jwt.InvalidTokenError:
            return _error(401, "InvalidAuthenticationInfo")
        container = request.match_info["container"].strip("/")
        if container and container not in self.containers:
            return _error(404, "ContainerNotFound")
        if params.get("comp") != "list":
            return _error(400, "InvalidQueryParameterValue")
        properties = f"<Properties><Last-Modified>{formatdate(usegmt=True)}</Last-Modified></Properties>"
        entries = "".join(f"<Container><Name>{name}</Name>{properties}</Container>" for name in self.containers)
        listing = "<Blobs/>" if container else f"<Containers>{entries}</Containers>"
        return _xml(f'<EnumerationResults ServiceEndpoint="{self.url}/">{listing}<NextMarker/></EnumerationResults>')
