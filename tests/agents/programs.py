"""The four real agents: how each is started and resumed, and what a user types at its screens."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Agent:
    command: str
    resume_flags: str
    key_variable: str
    prompt: str  # This is on the screen while it waits for the user.
    set_up: dict[str, tuple[str, ...]]  # Each screen of a first start, by a text on it, with the keys that answer it.
    quit: str
    suspend: tuple[str, ...] = ("C-z",)


AGENTS = {
    "claude": Agent(
        command="claude --dangerously-skip-permissions",
        resume_flags="--continue",
        key_variable="ANTHROPIC_API_KEY",
        prompt="bypass permissions on",
        set_up={
            "Choose the text style": ("Enter",),
            "\u276f No (recommended)": ("Up",),
            "\u276f No, exit": ("Down",),
            "\u276f Yes": ("Enter",),
            "Press Enter to continue": ("Enter",),
        },
        quit="/exit",
    ),
    "codex": Agent(
        command="codex --dangerously-bypass-approvals-and-sandbox",
        resume_flags="resume --last",
        key_variable="OPENAI_API_KEY",
        prompt="default · ",
        set_up={
            "1. Sign in with ChatGPT": ("3",),
            "1. Use an OpenAI API key": ("Enter",),
            "Detected OPENAI_API_KEY": ("Enter",),
            "1. Trust and continue": ("Enter",),
        },
        quit="/quit",
    ),
    "gemini": Agent(
        command="gemini --yolo --model gemini-2.5-pro",
        resume_flags="--resume",
        key_variable="GEMINI_API_KEY",
        prompt="Type your message",
        set_up={
            "1. Trust folder": ("Enter",),
            "Existing API key detected": ("Enter",),
            "Enter Gemini API Key": ("Enter",),
        },
        quit="/quit",
        suspend=("C-z", "C-z"),
    ),
    "opencode": Agent(
        command="opencode --model anthropic/claude-sonnet-4-5",
        resume_flags="--continue",
        key_variable="ANTHROPIC_API_KEY",
        prompt="ctrl+p commands",
        set_up={},
        quit="/exit",
    ),
}
