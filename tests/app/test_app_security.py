import os
import socket
from urllib.parse import urlsplit

import pytest
from app_support import encode_mask, make_box_mask, write_images

from masklike.app.auth import MAX_REQUEST_BYTES
from masklike.cli import main


def test_every_route_requires_the_token_and_has_a_description(client):
    root = client.url.rsplit("/", 2)[0]
    assert urlsplit(root).hostname == "127.0.0.1"
    paths = client.get(f"{client.url}openapi.json").json()["paths"]
    assert len(paths) > 15
    for path, methods in {**paths, "/": {"get": None}, "/js/main.js": {"get": None}}.items():
        for method, operation in methods.items():
            assert operation is None or operation["description"]
            for prefix in ("", "/" + "0" * 32, "/é"):
                assert client.request(method, root + prefix + path.format(index=0)).status_code == 403


def test_other_hosts_and_origins_are_rejected(client):
    port = urlsplit(client.url).port
    for headers in (
        {"Host": f"example.invalid:{port}"},
        {"Host": "127.0.0.1:1"},
        {"Origin": "http://example.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        assert client.get("status", headers=headers).status_code == 403
    assert client.get("status", headers={"Host": f"localhost:{port}"}).is_success


def test_launch_url_is_single_use(client):
    assert str(client.get(client.launch_url, follow_redirects=True).url) == client.url
    assert client.get(client.launch_url).status_code == 403


def test_request_size_is_limited(client):
    url = urlsplit(client.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        request_head = f"POST {url.path}api/annotations HTTP/1.1\r\nHost: {url.netloc}\r\n"
        connection.sendall(f"{request_head}Content-Length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(100)
    assert client.post("overlays", content=iter([b'{"ids": []}'])).status_code == 411


def test_invalid_requests_return_one_line_errors_and_change_nothing(client, output_directory):
    valid = encode_mask(make_box_mask())
    prompt = {"class_name": "object", "click": [5, 5]}
    for method, path, body in [
        ("PUT", "images/0/result", {"version": 0, "instances": [valid | {"box": [0, 0, 10**9, 10**9]}]}),
        ("PUT", "images/0/result", {"version": 0, "instances": [valid | {"counts": "é~~"}]}),
        ("PUT", "images/0/result", {"version": 0, "instances": [valid | {"class_name": "unknown"}]}),
        (
            "PUT",
            "images/0/result",
            {"version": 0, "instances": [valid | {"box": [0, 0, 1, 1], "counts": "1"}]},
        ),
        ("PUT", "images/-1/result", {"version": 0, "instances": []}),
        ("POST", "images/0/prompt", prompt | {"click": [500, 5]}),
        ("POST", "images/0/prompt", prompt | {"click": None}),
        ("POST", "images/0/prompt", prompt | {"region": [9, 9, 9, 9]}),
        ("POST", "images/0/candidates", {}),
        ("POST", "classes", {"name": "  "}),
        ("POST", "classes", {"name": "a\nb"}),
        ("PATCH", "classes", {"name": "object", "color": "url(x)"}),
        ("PATCH", "settings", {"threshold": 2}),
        ("POST", "exports", {"formats": ["../elsewhere"]}),
        ("POST", "exports", {"formats": ["coco"]}),
        ("POST", "concept", {"image_directory": ""}),
        ("POST", "annotations", {"files": {"a.json": "e30="}}),
        ("POST", "annotations", {"files": {"a": "", "a/b": ""}}),
    ]:
        response = client.request(method, path, json=body)
        assert response.is_client_error and "\n" not in response.json()["detail"], (path, body)
    assert {image["state"] for image in client.wait_until_idle()["images"]} == {"pending"}
    assert not (output_directory / "masks").exists()


def test_files_outside_the_image_directory_are_not_served(start_app, image_directory, tmp_path):
    outside = write_images(tmp_path / "outside", ["secret.png"])
    (image_directory / "link.png").symlink_to(outside / "secret.png")
    (image_directory / "linked").symlink_to(outside)
    (image_directory / "own.png").symlink_to(image_directory / "0.png")
    with start_app() as client:
        assert [image["name"] for image in client.add_example()["images"]][6:] == ["own.png"]
        assert "Skipped 2 image(s)" in client.request_json("GET", "project")["notices"][0]
        assert client.get("images/1/thumbnail").is_success
        (image_directory / "1.png").unlink()
        (image_directory / "1.png").symlink_to(outside / "secret.png")
        for route in ("thumbnail", "display", "result"):
            assert "outside the image directory" in client.get(f"images/1/{route}").json()["detail"]
        assert client.get(f"{client.url}%2e%2e/auth.py").status_code == 404


def test_corrupt_images_and_undecodable_names_are_tolerated(start_app, image_directory):
    (image_directory / "broken.jpg").write_bytes(b"not an image")
    write_images(image_directory, [os.fsdecode(b"z\xff.png")])
    with start_app() as client:
        *_, corrupt, undecodable = client.add_example(7)["images"]
        assert corrupt["state"] == "error" and "broken.jpg" in corrupt["error"]
        assert (undecodable["name"], undecodable["state"]) == ("z?.png", "reviewed")
        assert client.request_json("POST", "exports", formats=["coco"])[0]["image_count"] == 7


def test_failed_disk_write_is_reported_to_the_client(client, output_directory):
    (output_directory / "masks").write_text("not a directory")
    response = client.put("images/0/result", json={"version": 0, "instances": [encode_mask(make_box_mask())]})
    assert response.status_code == 503 and "masks" in response.json()["detail"]
    (output_directory / "masks").unlink()
    assert client.save_result(0, encode_mask(make_box_mask()))["state"] == "reviewed"


@pytest.mark.parametrize("expected_message", ["in use", "no images", "not a directory", "Another masklike"])
def test_command_reports_startup_errors(
    expected_message, client, image_directory, output_directory, tmp_path, capsys
):
    (tmp_path / "empty").mkdir()
    arguments = {
        "in use": [image_directory, "-o", tmp_path / "other", "--port", urlsplit(client.url).port],
        "no images": [tmp_path / "empty", "-o", tmp_path / "other"],
        "not a directory": [image_directory / "0.png", "-o", tmp_path / "other"],
        "Another masklike": [image_directory, "-o", output_directory],
    }[expected_message]
    assert main(["app", *map(str, arguments), "--no-browser"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line and not (tmp_path / "other").exists()
