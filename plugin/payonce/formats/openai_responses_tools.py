"""The billed use of built-in tools in an OpenAI Responses response."""

from msgspec.structs import replace

from payonce.formats.parse_state import ResponseParseState
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_str, parse_count

# Placeholder for the model of an image tool that the response does not name.
IMAGE_TOOL = "<image tool>"
LARGEST_IMAGE_TOKENS = 8_000
# The client executes these, or they cost only tokens. Any other call is assumed to have a fee.
CALLS_WITH_NO_FEE = frozenset(
    {
        *("function_call", "custom_tool_call", "computer_call", "local_shell_call"),
        *("apply_patch_call", "tool_search_call", "mcp_call", "mcp_approval_request"),
        *("clock_call", "video_metadata_call", "video_read_call"),
    }
)
_CONTAINER = "container:"
_IMAGE = "image:"
_MAX_KINDS = 100


def record_tool_call(item: Json, state: ResponseParseState) -> None:
    type_name = as_str(item.get("type"))
    if type_name in CALLS_WITH_NO_FEE or item.get("status") == "failed":
        return
    if len(state.occurrences) >= _MAX_KINDS:
        return
    if type_name in ("code_interpreter_call", "shell_call"):
        container = item.get("container_id") or as_dict(item.get("environment")).get("container_id")
        if container or type_name == "code_interpreter_call":
            state.record_occurrence(_CONTAINER + as_str(container)[:200])
        return
    name = type_name.removesuffix("_call")[:64]
    if type_name == "image_generation_call":
        name = _IMAGE + get_image_variant(item)
    # Opening a page or finding text in one is an item of the same type, and has no fee.
    if type_name != "web_search_call" or as_dict(item.get("action")).get("type") in (
        None,
        "search",
    ):
        state.record_occurrence(name, state.count_occurrences(name))


def add_tool_usage(usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
    reported = state.billing.get("tool_usage") or as_dict(
        as_dict(state.raw_usage).get("tool_usage")
    )
    tools = state.billing.get("tools", [])
    if not (state.occurrences or reported or tools):
        return usage
    counts = state.counts
    billed_searches = as_dict(reported.get("web_search")).get("num_requests")
    searches = parse_count(billed_searches, counts.pop("web_search", None))
    images = {name: counts.pop(name) for name in list(counts) if name.startswith(_IMAGE)}
    containers = [name for name in counts if name.startswith(_CONTAINER)]
    uses: dict[str, float] = {name: n for name, n in counts.items() if name not in containers}
    # A container that the request named was billed when it was created.
    named = {_CONTAINER + _get_container_id(tool) for tool in tools} - {_CONTAINER}
    if new := set(containers) - named:
        uses["code_session"] = len(new)
    return replace(
        usage,
        web_searches=searches,
        uses=usage.uses | uses,
        search_context_size=get_search_context_size(tools),
        delegated=_build_image_usages(
            as_dict(reported.get("image_gen")), images, get_image_model(tools)
        ),
    )


def get_image_model(tools: list[Json]) -> str:
    for tool in tools:
        if tool.get("type") == "image_generation" and as_str(tool.get("model")):
            return as_str(tool["model"])[:200]
    return IMAGE_TOOL


def get_image_variant(source: Json) -> str:
    size = as_str(source.get("size")).replace("auto", "") or "1024x1024"
    return f"{as_str(source.get('quality'))}/{size.replace('x', '-x-')}"[:64].lower()


def get_search_context_size(tools: list[Json]) -> str | None:
    sizes = (as_str(tool.get("search_context_size"))[:20] for tool in tools)
    return next(filter(None, sizes), None)


def parse_image_usage(raw: Json) -> TokenUsage:
    """Parse the usage of the image tool or the Images API. Output defaults to image tokens."""
    outputs = parse_count(raw.get("output_tokens"))
    image_tokens = parse_count(as_dict(raw.get("output_tokens_details")).get("image_tokens"))
    return TokenUsage(
        input_tokens=parse_count(raw.get("input_tokens")) or 0,
        output_tokens=outputs or image_tokens,
        image_input_tokens=parse_count(
            as_dict(raw.get("input_tokens_details")).get("image_tokens")
        ),
        image_output_tokens=image_tokens or outputs,
    )


def _build_image_usages(
    raw: Json, images: dict[str, int], model: str
) -> tuple[tuple[str, TokenUsage], ...]:
    tokens = parse_image_usage(raw)
    if tokens.output_tokens:
        return ((model, tokens),)
    usages = []
    for name, number in images.items():
        variant = name.removeprefix(_IMAGE)
        usages.append(
            (
                model,
                TokenUsage(is_billed_per_unit=True, uses={"output_image": number}, variant=variant),
            )
        )
    return tuple(usages)


def _get_container_id(tool: Json) -> str:
    return as_str(tool.get("container") or as_dict(tool.get("environment")).get("container_id"))
