import pytest

from jaxgpt.server.guard import MAX_BODY_BYTES

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Host": "site.example:8000", "Origin": "http://site.example:8000"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "site.example", "X-Forwarded-Host": "localhost"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_are_refused(connect, headers, status):
    client = connect()
    assert client.get("/status", headers=headers).status_code == status
    # 409, for a run without text, shows that the request got through.
    assert client.post("/sample", headers=headers).status_code == {200: 409, 403: 403}[status]


def test_a_token_guards_all_but_the_pages(connect):
    client = connect(token="sesame")
    routes = client.get("/openapi.json").json()["paths"]
    assert {"/load", "/train", "/sample", "/status"} < set(routes)
    for path, methods in routes.items():
        for given in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é".encode()):
            response = client.request(*methods, path, headers={"Authorization": given})
            assert response.status_code == 401
    right = {"Authorization": "Bearer sesame", "Host": "lab.example"}
    assert client.get("/status", headers=right).status_code == 200
    assert client.get("/status", headers=right | {"Origin": "null"}).status_code == 403
    for path in ("/", "/page/main.js", "/docs"):
        assert "frame-ancestors 'none'" in client.get(path).headers["Content-Security-Policy"]
        assert client.get(path).status_code == 200


@pytest.mark.parametrize("framing", [bytes, lambda body: iter([body])], ids=["whole", "chunked"])
def test_the_body_has_a_limit(connect, framing):
    client, body = connect(), b"{}".ljust(MAX_BODY_BYTES)
    assert client.post("/sample", content=framing(body), headers=JSON).status_code == 409
    response = client.post("/sample", content=framing(body + b" "), headers=JSON)
    assert response.status_code == 413 and "8 MiB" in response.json()["detail"]


def test_a_form_is_told_to_send_json(connect):
    response = connect().post("/load", data={"text": "emma"})
    assert response.status_code == 415 and "application/json" in response.json()["detail"]
