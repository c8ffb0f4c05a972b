"""Documents, directories and git repositories for the tests of document chunks."""

import os
import random
import subprocess
from datetime import UTC, datetime

NOW = datetime(2026, 9, 1, 9, tzinfo=UTC)
POLICY = (
    "Expense rules. Trains are preferred for trips under five hours. A hotel night may cost {} euros. "
    "Claims are paid with the next salary. Questions go to the finance team."
)
HOTEL_QUESTION = "What may a hotel night cost?"


def get_now():
    return NOW


def make_chunk(text, source, time, **metadata):
    return {"text": text, "source": source, "time": time, **metadata}


def make_paragraph(seed, word_count=60):
    """Return a sentence of random words, which shares no shingle with that of another `seed`."""
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 8))) for _ in range(word_count))
    return " ".join(words).capitalize() + "."


def write_file(path, content, time):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    timestamp = datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp()
    os.utime(path, (timestamp, timestamp))


def run_git(directory, *arguments, time="2020-01-01"):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}
        environment[f"GIT_{role}_DATE"] = f"{time}T12:00:00Z"
    subprocess.run(["git", "-C", directory, *arguments], env=environment, check=True, capture_output=True)


def commit_files(directory, time, contents):
    """Commit `contents` by relative path at `time`. None deletes a file."""
    if not (directory / ".git").exists():
        directory.mkdir(parents=True, exist_ok=True)
        run_git(directory, "init")
    for name, content in contents.items():
        if content is None:
            (directory / name).unlink()
        else:
            write_file(directory / name, content, time)
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--allow-empty", "--message", "Edit", time=time)


def make_html_page(amount):
    return (
        f"<!DOCTYPE html><html><head><style>p {{ top: 0 }}</style><script>build = {amount};</script></head>"
        f"<body><nav></nav><ol><li>Read.</li></ol><p>{POLICY.format(amount)}</p></body></html>"
    )
