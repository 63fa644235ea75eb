"""Many callers at once."""

import asyncio
import json
import resource


def allow_many_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


async def ask_at_once(daemon, name, callers):
    """Each has a connection of its own, and none asks until all are connected. Gives their tokens."""
    allow_many_descriptors()
    everyone_connected = asyncio.Barrier(callers)

    async def ask():
        reader, writer = await asyncio.open_unix_connection(daemon.run_dir / "http.sock")
        await everyone_connected.wait()
        writer.write(f"GET /v1/credentials/{name} HTTP/1.0\r\n\r\n".encode())
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])["token"]

    return await asyncio.gather(*(ask() for _ in range(callers)))
