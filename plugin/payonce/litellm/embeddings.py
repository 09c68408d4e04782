"""An embedding call that sends only uncached inputs and merges in the cached vectors."""

from typing import Any

import litellm
import msgspec
from msgspec.structs import replace

from payonce.cache.embeddings.inputs import parse_embedding_batch
from payonce.formats.values import Json, as_str
from payonce.litellm.arguments import Kwargs
from payonce.litellm.request_body import apply_body_changes
from payonce.pipeline.embeddings import MergeResult
from payonce.pipeline.request import RequestContext
from payonce.pipeline.storing import UpstreamResponse


class PartialEmbeddingCall:
    """Only the provider request omits inputs. LiteLLM's hooks, retries and logs get all."""

    def __init__(
        self, request: RequestContext, kwargs: Kwargs, body: Json, *, may_split: bool
    ) -> None:
        self._request = request
        self._model = as_str(kwargs.get("model"))
        self._full_body = body
        self._merge_result = MergeResult()
        parsed_body = request.info.parsed_body
        # The deployment's model and fields, or a retry's changes, may differ from the cache
        # lookup's.
        self._matches_lookup = (
            parse_embedding_batch(parsed_body.api_format, body, self._model) == parsed_body.batch
        )
        if not (may_split and self._matches_lookup):
            request.disable_splitting()
        self.body = request.remove_cached_inputs(body)

    @property
    def must_resend(self) -> bool:
        return self._merge_result.must_resend

    def remove_cached_inputs(self, kwargs: Kwargs) -> Kwargs:
        if self.body is self._full_body:
            return kwargs
        # A later hook may have rewritten the inputs, for example to mask names.
        inputs = {"input": (kwargs.get("extra_body") or {}).get("input") or kwargs["input"]}
        if len(inputs["input"]) != len(self._full_body["input"]):
            self._matches_lookup = False
            self._request.disable_splitting()
            return kwargs
        return apply_body_changes(kwargs, inputs, self._request.remove_cached_inputs(inputs))

    async def store(self, response: UpstreamResponse, decoded_body: Json | None) -> str | None:
        """Store the vectors. Return the reason why the response is uncacheable, if any."""
        if not self._matches_lookup:
            await self._request.store(
                replace(
                    response, uncacheable_reason=response.uncacheable_reason or "inputs_changed"
                )
            )
            return response.uncacheable_reason
        self._merge_result = await self._request.merge_cached_embeddings(response, decoded_body)
        if self._merge_result.error is not None or self.must_resend:
            # Skip `store`, so that the response of a further call can still be stored.
            return "incomplete"
        await self._request.store(response)
        return response.uncacheable_reason

    def merge_result(self, result: Any) -> Any:
        """Return `result` with a vector for each of the caller's inputs."""
        error = self._merge_result.error
        if error is not None:
            raise litellm.exceptions.APIError(error.status, error.message, "payonce", self._model)
        if self._merge_result.body is not None:
            # Items are dicts or LiteLLM objects, depending on the provider.
            item_class = type(result.data[0])
            items = msgspec.json.decode(self._merge_result.body)["data"]
            result.data = [item_class(**item) for item in items]
        return result
