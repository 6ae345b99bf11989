"""A task with a compose file. `docker compose` reads the file, and brings it up on an engine of the task's own."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import secrets
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import yaml

from governor._client.compose_program import find_compose
from governor._client.sandbox_core import allow_only
from governor._client.steps import drive_async
from governor._text.names import printable, quoted
from governor.adapters import _replies
from governor.adapters._containers import last_words, program_ended
from governor.errors import SandboxGone, SandboxKilled, SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.sandbox_async import AsyncSandbox
