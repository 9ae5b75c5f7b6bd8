"""A way past FastAPI's router for the one route whose speed matters."""

from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from firstlight.serving.problems import on_error


class Shortcut:
    """Calls a route's endpoint directly. It must take only the request, and return a whole response."""

    def __init__(self, app: ASGIApp, route: APIRoute) -> None:
        self._app, self._route = app, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != self._route.path or scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        scope["route"], request = self._route, Request(scope, receive)
        try:
            response = await self._route.endpoint(request)
        except HTTPException as error:
            response = on_error(request, error)
        await response(scope, receive, send)
