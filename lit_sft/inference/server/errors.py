"""Errors in OpenAI's form."""

from typing import Any

from pydantic import ValidationError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

    @classmethod
    def of(cls, error: ValidationError) -> "ApiError":
        """For the first fault in a request's body."""
        fault = error.errors()[0]
        if not fault["loc"]:
            return cls(400, f"The body must be a JSON object. {fault['msg']}.")
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            return unsupported(".".join(map(str, fault["loc"])))
        return cls(400, f"{name}: {fault['msg']}.", name)


def unsupported(name: str, fix: str = "Leave it out") -> ApiError:
    return ApiError(400, f"This server cannot honour {name}. {fix}.", name, "unsupported_parameter")
