"""An exception in payonce's own code fails no SDK or Router call in observe mode."""

import litellm
import pytest

from tests.litellm.injected_faults import CALL_TARGETS, inject_fault
from tests.litellm.versions.hosts import RouterHost, SdkHost

HOSTS = [(SdkHost, "sync"), (SdkHost, "async"), (RouterHost, "sync"), (RouterHost, "async")]
KINDS_BY_MODE = {"sync": ["chat"], "async": ["chat", "messages"]}


@pytest.mark.parametrize("target", CALL_TARGETS)
def test_observe_mode_returns_the_response(enable_callback, provider, tmp_path, target):
    callback = enable_callback(mode="observe")
    runtime = callback.runtime_provider.start()
    hosts = [(host_class(tmp_path, provider, mode), mode) for host_class, mode in HOSTS]
    provider.script(text="~")
    with inject_fault(target) as calls:
        responses = [
            host.send_call(kind, "tenant", stream=is_stream)
            for host, mode in hosts
            for kind in KINDS_BY_MODE[mode]
            for is_stream in (False, True)
        ]
    assert calls
    assert [response for response in responses if "~" not in str(response)] == []
    assert provider.count() == len(responses)
    assert runtime.counters.counts["faults", "litellm_integration"]


@pytest.mark.parametrize(
    "target", ["routed_request:RoutedRequest.admit_attempt", "provider_call:ProviderCall.on_end"]
)
@pytest.mark.parametrize(("host_class", "mode"), HOSTS)
def test_observe_mode_raises_the_providers_error(
    enable_callback, provider, tmp_path, host_class, mode, target
):
    enable_callback(mode="observe")
    provider.script(status=404)
    with inject_fault(target), pytest.raises(litellm.NotFoundError):
        host_class(tmp_path, provider, mode).send_call("chat", "tenant")
    assert provider.count() == 1


@pytest.mark.parametrize(("host_class", "mode"), HOSTS)
def test_enforce_mode_does_not_skip_a_failed_budget_check(
    enable_callback, provider, tmp_path, host_class, mode
):
    enable_callback(budget_total=1)
    target = "routed_request:RoutedRequest.admit_attempt"
    with inject_fault(target), pytest.raises(Exception, match=target):
        host_class(tmp_path, provider, mode).send_call("chat", "tenant")
    assert provider.count() == 0
