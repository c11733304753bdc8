"""Turns an ended run into what a model reads."""

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

from kimo.cli.client import Json

IMAGE_TYPES = ("image/png", "image/jpeg")
TEXT_TYPES = ("text/markdown", "text/plain")
MAX_RESULT_CHARACTERS = 64 * 2**10


def render_run(run: Json) -> CallToolResult:
    """Return the run's output, its results and how it has failed. It is an error unless it has succeeded."""
    blocks: list[ContentBlock] = []
    if run["stdout"]:
        blocks.append(TextContent(text=run["stdout"]))
    if run["stderr"]:
        blocks.append(TextContent(text=f"Standard error:\n{run['stderr']}"))
    if run["truncated"]:
        blocks.append(
            TextContent(text="The output was cut short. Write it to a file, and read parts of that.")
        )
    blocks += filter(None, map(_render_bundle, run.get("results") or []))
    is_error = run["state"] != "succeeded"
    if is_error:
        blocks.append(TextContent(text=_describe_failure(run)))
    return CallToolResult(content=blocks or [TextContent(text="Done, with no output.")], is_error=is_error)


def _render_bundle(bundle: Json) -> ContentBlock | None:
    """Return the best form for a model of one of a kernel's results: an image, or else text."""
    if image_type := next((each for each in IMAGE_TYPES if bundle.get(each)), None):
        return ImageContent(data=bundle[image_type], mime_type=image_type)
    text = next((bundle[each] for each in TEXT_TYPES if bundle.get(each)), "")
    if len(text) > MAX_RESULT_CHARACTERS:
        text = f"{text[:MAX_RESULT_CHARACTERS]}\nThe result was cut short."
    return TextContent(text=text) if text else None


def _describe_failure(run: Json) -> str:
    if exception := run.get("exception"):
        return exception["traceback"] or f"{exception['name']}: {exception['value']}"
    if run["reason"] == "exited":
        return f"It exited with code {run['exit_code']}."
    return f"It ended with {run['reason']}. {run['detail'] or ''}".strip()
