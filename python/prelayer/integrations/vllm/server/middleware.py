"""How prelayer gets into each process that answers HTTP."""

import contextlib
import json
from typing import Any

from prelayer.integrations.vllm.server.names import add_soft_prompts, wrong_route


class Middleware:
    """For vLLM's `--middleware`. It adds the names as the server starts, and watches one route.

    An endpoint plugin would have to be listed in VLLM_PLUGINS. Setting that turns the unlisted plugins off, and
    listing them all turns on those that wait to be named, such as the one that downloads LoRAs for clients.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            try:
                add_soft_prompts(scope["app"].state)
            except Exception as error:  # uvicorn would take it for an app with no startup, and carry on
                await send({"type": "lifespan.startup.failed", "message": f"prelayer: {error!r}"})
                raise
        elif scope["type"] == "http" and scope["path"].endswith("/invocations"):
            return await self._invocation(scope, receive, send)
        await self._app(scope, receive, send)

    async def _invocation(self, scope: Any, receive: Any, send: Any) -> None:
        """SageMaker's route overwrites `model` before any handler sees it, so the base model would answer."""
        from starlette.requests import Request
        from starlette.responses import JSONResponse
        from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

        body, name = await Request(scope, receive).body(), None
        with contextlib.suppress(AttributeError, ValueError, RecursionError):  # vLLM reports those
            name = json.loads(body).get("model")
        if isinstance(name, str) and name in scope["app"].state.args.prelayer.entries:
            await JSONResponse(create_error_response(wrong_route(name)).model_dump(), 400)(scope, receive, send)
            return
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)
