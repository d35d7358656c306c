"""The loopback HTTP server of `dsc label`.

Every URL starts with a random token. A request must also name a loopback host, which defeats DNS
rebinding, and any origin that it states must be the page's own.
"""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from dsc import limits
from dsc.errors import InputError
from dsc.imaging.decoding import FULL_SIZE
from dsc.labelling.label_file import ConflictError
from dsc.labelling.session import LabellingSession
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import describe_error

_LOOPBACK_ADDRESS = "127.0.0.1"
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def create_application(session: LabellingSession, page: str, token: str) -> web.Application:
    """Return the application that serves the HTML `page` and `session` under `/token/`."""

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        own_origin = f"http://{request.host}"
        if not (
            request.host.partition(":")[0] in (_LOOPBACK_ADDRESS, "localhost")
            and request.headers.get("Origin", own_origin) == own_origin
            and secrets.compare_digest(ascii(request.url.parts[1:2]), ascii((token,)))
        ):
            raise web.HTTPForbidden(text="Open the address that dsc label printed.")
        response = await handler(request)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    async def send_page(request: web.Request) -> web.Response:
        return web.Response(text=page, content_type="text/html")

    async def send_image(request: web.Request) -> web.Response:
        row, size = request.match_info["row"], request.query.get("size", FULL_SIZE)
        body, content_type = await _call_session(session.encode_image, row=row, max_size=size)
        return web.Response(body=body, content_type=content_type)

    def create_json_route(name: str, method: Callable[..., Any]) -> web.RouteDef:
        async def handle_request(request: web.Request) -> web.Response:
            try:
                arguments = {to_snake(key): value for key, value in (await request.json()).items()}
            except ValueError, AttributeError:
                raise web.HTTPBadRequest(text="The request body is not a JSON object.") from None
            return web.json_response(await _call_session(method, **arguments))

        return web.post(f"/{token}/{name}", handle_request)

    application = web.Application(
        middlewares=[authorize_request], client_max_size=limits.MAX_CSV_BYTES
    )
    application.add_routes(
        [
            web.get(f"/{token}/", send_page),
            web.get(f"/{token}/images/{{row}}", send_image),
            create_json_route("status", session.get_status),
            create_json_route("screen", session.select_screen),
            create_json_route("changes", session.save_changes),
            create_json_route("rename", session.rename_class),
            create_json_route("accuracy", session.estimate_accuracy),
        ]
    )
    return application


async def _call_session(method: Callable[..., Any], /, **arguments: Any) -> Any:
    """Call `method` on a thread, and convert its errors to HTTP responses."""
    try:
        return await asyncio.to_thread(method, **arguments)
    except ConflictError as error:
        raise web.HTTPConflict(text=str(error)) from None
    except (InputError, ValidationError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except UnreadableFileError as error:
        raise web.HTTPNotFound(text=str(error)) from None
    except OSError as error:
        raise web.HTTPInternalServerError(text=f"{describe_error(error)}.") from None


@contextmanager
def serve_session(session: LabellingSession, page: str, port: int = 0) -> Iterator[str]:
    """Serve on a background thread, and yield the page's URL. `port` 0 takes a free port."""
    try:
        listener = socket.create_server((_LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise InputError(f"Cannot listen on --port {port}: {describe_error(error)}.") from None
    token, loop = secrets.token_urlsafe(16), asyncio.new_event_loop()
    runner = web.AppRunner(create_application(session, page, token), shutdown_timeout=2)
    thread = threading.Thread(target=loop.run_forever, name="dsc-label-server", daemon=True)
    thread.start()

    def run_coroutine(coroutine: Any) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        run_coroutine(runner.setup())
        run_coroutine(web.SockSite(runner, listener).start())
        yield f"http://{_LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/"
    finally:
        run_coroutine(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
