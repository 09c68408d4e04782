"""Video generation. The response only confirms that a job has started."""

import re

from payonce.formats.openai_media import MediaRoute
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, coerce_count

_DEFAULT_VIDEO_SECONDS = 8
_OPENAI_DEFAULT_MODEL = "sora-2"


class VideoGeneration(MediaRoute):
    name = "videos"
    path = re.compile(
        r"/videos(/(edits|extensions|generations|video_[\w=-]+/remix))?$"
        r"|/models/(?P<model>veo-[^/]+):predictLongRunning$|/async-invoke$"
    )
    has_ambiguous_path = True
    identifying_fields = (("prompt",), ("instances",), ("modelid", "modelinput"))

    def get_default_model(self, body: Json) -> str:
        # Google's and Bedrock's bodies have no top-level `prompt`.
        return _OPENAI_DEFAULT_MODEL if "prompt" in body else ""

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        parameters = as_dict(body.get("parameters"))
        requested_seconds = (
            body.get("seconds") or body.get("duration") or parameters.get("durationSeconds")
        )
        seconds = (coerce_count(requested_seconds) or _DEFAULT_VIDEO_SECONDS) * (
            coerce_count(parameters.get("sampleCount")) or 1
        )
        return [TokenUsage(is_billed_per_unit=True, uses={"output_second": seconds})]

    def parse_usage(self, raw: Json) -> TokenUsage:
        return TokenUsage()
