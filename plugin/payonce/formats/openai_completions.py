"""OpenAI text Completions, whose responses have the structure of Chat Completions."""

import re

from payonce.formats.base import SamplingParams
from payonce.formats.openai_chat import OpenAIChat
from payonce.formats.values import Json


class OpenAICompletions(OpenAIChat):
    name = "openai_completions"
    path = re.compile(r"/completions$")
    prompt_fields = ("prompt",)
    prefix_fields = ()

    def get_sampling_params(self, body: Json) -> SamplingParams:
        """Each prompt of a batch gets its own choices."""
        temperature, choices, limit = super().get_sampling_params(body)
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            choices *= len(prompt)
        return SamplingParams(temperature, choices, limit)
