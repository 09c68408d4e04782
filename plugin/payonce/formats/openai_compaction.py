"""OpenAI Responses compaction."""

import re

from payonce.formats.openai_responses import OpenAIResponses
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import mark_complete
from payonce.formats.values import Json, as_dict


class ResponseCompaction(OpenAIResponses):
    name = "openai_compaction"
    path = re.compile(r"/responses/compact$")
    needs_price = False
    stores_responses = False

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usage")))
