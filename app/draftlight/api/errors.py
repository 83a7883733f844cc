"""The API refuses a request in its protocol's error shape: Anthropic's on its routes, and else OpenAI's."""

from typing import Any

from starlette.responses import JSONResponse

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
ANTHROPIC_ROUTE = "/v1/messages"


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": "2"} if status in (429, 503) else {}
        kind = TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str = "") -> JSONResponse:
        body = self.anthropic_body if path.startswith(ANTHROPIC_ROUTE) else self.body
        return JSONResponse(body, self.status, self.headers)
