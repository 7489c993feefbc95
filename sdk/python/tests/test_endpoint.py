from berth._endpoint import Endpoint


def test_a_url_may_end_in_v1():
    prefixes = [Endpoint(f"http://localhost{path}", None, None).prefix for path in ("", "/v1", "/v1/", "/proxy/v1")]
    assert prefixes == ["/v1", "/v1", "/v1", "/proxy/v1"]


def test_a_key_is_trimmed():
    assert Endpoint("http://localhost", "\ufeffkey\r\n", None).headers.endswith("Bearer key\r\n")
