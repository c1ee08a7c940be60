"""The error that becomes an HTTP error response in OpenAI's format."""

MAX_MESSAGE_LENGTH = 1000
"""A longer message loses its middle, because it may quote whatever a client sent."""


class ApiError(Exception):
    """An error to send to the client, with its HTTP `status` and its JSON `body`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        if len(message) > MAX_MESSAGE_LENGTH:
            half = MAX_MESSAGE_LENGTH // 2
            message = f"{message[:half]} ... {message[-half:]}"
        super().__init__(message)
        if status >= 500:
            error_type = "server_error"
        elif status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": error_type, "param": None, "code": code}}
