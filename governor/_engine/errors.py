"""The errors that the engine answers with. Clients act on the status, and on Docker's words at the message's start."""

from __future__ import annotations

from governor.errors import SandboxGone, SandboxPolicyError


class ApiError(Exception):
    status = 500


class BadRequest(ApiError):
    status = 400


class Forbidden(ApiError):
    status = 403


class NotFound(ApiError):
    status = 404


class Conflict(ApiError):
    status = 409


class NotServed(ApiError):
    status = 501


def refusal(what: str) -> BadRequest:
    return BadRequest(f"{what} is not something that Governor can give. Leave that option out.")


def status_of(error: Exception) -> int:
    if isinstance(error, ApiError):
        return error.status
    if isinstance(error, SandboxPolicyError):
        return BadRequest.status
    if isinstance(error, SandboxGone):
        return Conflict.status
    return ApiError.status
