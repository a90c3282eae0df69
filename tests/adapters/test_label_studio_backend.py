"""The ML backend against a mock Label Studio on loopback."""

import base64
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from export_samples import SIZE, make_complex_result, make_photo, make_result
from fastapi.testclient import TestClient
from label_studio_samples import CONTROLS, LABEL, draw_result, encode_png, make_config
from label_studio_samples import make_result as make_annotation_result
from scenes import compute_iou

from masklike.adapters.label_studio import backend as backend_module
from masklike.adapters.label_studio import client as client_module
from masklike.adapters.label_studio import server as server_module
from masklike.adapters.label_studio.backend import Backend
from masklike.adapters.label_studio.client import LabelStudioClient, ServerError
from masklike.adapters.label_studio.examples import ProjectReader, load_training_set
from masklike.adapters.label_studio.interface import SHAPES, parse_interface
from masklike.adapters.label_studio.server import create_app, derive_access_key
from masklike.cli import create_parser, main
from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.io.read_options import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")

LEGACY_TOKEN, PERSONAL_TOKEN = "0123abcd", "header.payload.signature"
IMAGE = encode_png(make_photo())
LABELS = np.zeros(SIZE, int)
LABELS[5:20, 6:24], LABELS[22:36, 30:50] = 1, 2


def select_fields(task, fields):
    """Apply the `include` parameter, which Label Studio also applies to a task's annotations."""
    annotations = [{key: item[key] for key in fields if key in item} for item in task["annotations"]]
    return {key: task[key] for key in fields if key in task} | {"annotations": annotations}


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self.path)
        if body == {"refresh": PERSONAL_TOKEN}:
            self.send_content(200, json.dumps({"access": self.server.access_token}).encode())
        else:
            self.send_content(401)

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append(self.path)
        query = dict(parse_qsl(url.query))
        if self.headers["Authorization"] not in (f"Token {LEGACY_TOKEN}", f"Bearer {server.access_token}"):
            self.send_content(401)
        elif url.path == "/api/tasks/":
            size = int(query["page_size"])
            tasks = server.tasks[::-1][size * (int(query["page"]) - 1) :][:size]
            if "annotations" in (fields := query["include"].split(",")):
                tasks = [select_fields(task, fields) for task in tasks]
            self.send_content(200, json.dumps({"total": len(server.tasks), "tasks": tasks}).encode())
        elif url.path in server.redirects:
            self.send_content(302, location=server.redirects[url.path])
        elif url.path in server.files:
            self.send_content(200, server.files[url.path])
        else:
            self.send_content(404)

    def send_content(self, status, content=b"", location=None):
        self.send_response(status)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url, server.access_token = f"http://127.0.0.1:{server.server_port}", "first"
        server.requests, server.tasks, server.redirects, server.files = [], [], {}, {"/data/a.png": IMAGE}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with run_mock_server() as server:
        yield server


@pytest.fixture
def client(server):
    with closing(LabelStudioClient(server.url, LEGACY_TOKEN)) as client:
        yield client


class RecordingSegmenter:
    """Learns with the tiny networks, and finds a known result."""

    def __init__(self, segmenter):
        self.settings, self.reading, self._segmenter = segmenter.settings, segmenter.reading, segmenter
        self.learned, self.may_learn = [], threading.Event()
        self.may_learn.set()

    def learn(self, examples):
        self.may_learn.wait()
        self.learned.append(examples)
        return self._segmenter.learn(examples)

    def segment(self, image, concept):
        assert image.size == SIZE[::-1]
        return make_result((LABELS == 2, concept.classes[0]), classes=concept.classes)


@pytest.fixture
def segmenter(tiny_segmenter):
    return RecordingSegmenter(tiny_segmenter)


@pytest.fixture
def http(client, segmenter):
    with closing(Backend(client, segmenter, 2)) as backend:
        yield TestClient(create_app(backend, "key"), base_url="http://testserver/key")


def make_task(task_id, *results, url="/data/a.png", **fields):
    annotations = [{"result": result, **fields} for result in results]
    return {"id": task_id, "data": {"image": url}, "annotations": annotations}


def make_annotated_task(task_id, shape="polygon", class_name="coin", **fields):
    return make_task(task_id, make_annotation_result(LABELS, shape, class_name), **fields)


def request_predictions(http, *tasks, controls=CONTROLS["polygon"]):
    body = {"project": "7.1700000000", "label_config": make_config(controls), "tasks": tasks}
    return http.post("/predict", json=body).raise_for_status().json()["results"]


def request_version(http, controls=CONTROLS["polygon"]):
    return http.post("/setup", json={"project": "7.1700000000", "schema": make_config(controls)})


@pytest.mark.parametrize("shape", SHAPES)
def test_annotations_become_examples_and_instances_become_regions(server, http, segmenter, shape):
    server.tasks.append(make_annotated_task(1, shape))
    annotated, (prediction,) = request_predictions(
        http, *server.tasks, make_task(2), controls=CONTROLS[shape]
    )
    assert annotated == []
    assert prediction["model_version"] == request_version(http, CONTROLS[shape]).json()["model_version"]
    assert np.array_equal(draw_result(prediction["result"], SIZE), LABELS == 2)
    (entry,), (examples,) = prediction["result"], segmenter.learned
    assert (entry["from_name"], entry["to_name"], entry["value"][entry["type"]]) == (
        "tool",
        "photo",
        ["coin"],
    )
    if shape == "rectangle":
        assert np.allclose([example.box for example in examples], [(6, 5, 24, 20), (30, 22, 50, 36)])
    else:
        assert compute_iou(examples[0].instance_labels == 2, LABELS == 2) > 0.9


def test_concept_is_refitted_only_when_annotations_change(server, http, segmenter):
    assert request_predictions(http, make_task(9)) == [[]]
    versions = [request_version(http).json()]
    for task_id in (1, 2):
        server.tasks.append(make_annotated_task(task_id))
        assert request_predictions(http, make_task(9)) == request_predictions(http, make_task(9)) != [[]]
        assert request_version(http).json() not in versions
        versions.append(request_version(http).json())
    assert list(map(len, segmenter.learned)) == [1, 2]
    server.tasks.clear()
    assert request_predictions(http, make_task(9)) == [[]]


def test_single_task_gets_the_previous_concept_during_a_long_fit(server, http, segmenter, monkeypatch):
    server.tasks.append(make_annotated_task(1))
    first = request_predictions(http, make_task(9))
    server.tasks.append(make_annotated_task(2))
    monkeypatch.setattr(backend_module, "REFIT_TIMEOUT_SECONDS", 0)
    segmenter.may_learn.clear()
    try:
        event = {
            "action": "START_TRAINING",
            "project": {"id": 7, "label_config": make_config(CONTROLS["polygon"])},
        }
        assert http.post("/webhook", json=event).is_success
        assert request_predictions(http, make_task(9)) == first
    finally:
        segmenter.may_learn.set()
    (prediction,), _ = request_predictions(http, make_task(9), make_task(10))
    assert prediction["model_version"] == request_version(http).json()["model_version"]
    assert len(segmenter.learned) == 2


def test_long_batch_makes_label_studio_request_each_task(server, http, monkeypatch):
    server.tasks.append(make_annotated_task(1))
    monkeypatch.setattr(backend_module, "BATCH_TIMEOUT_SECONDS", -1)
    assert request_predictions(http, make_task(8), make_task(9)) == [[]]
    assert len(request_predictions(http, make_task(8))[0]) == 1


def test_bad_tasks_are_skipped_by_id(server, http, segmenter, caplog):
    server.files |= {"/data/text.png": b"text", "/data/cut.png": IMAGE[:-60]}
    server.files["/data/small.png"] = encode_png(make_photo((9, 9)))
    urls = ["/data/missing.png", "/data/text.png", "/data/cut.png", None, "/data/small.png"]
    server.tasks += [make_annotated_task(1), make_task(2, [{"to_name": "photo", "value": 5}])]
    server.tasks += [make_annotated_task(task_id, url=url) for task_id, url in enumerate(urls, 3)]
    results = request_predictions(http, make_task(8, url=urls[0]), make_task(9, url=urls[1]), make_task(10))
    assert list(map(len, results)) == [0, 0, 1] and len(segmenter.learned[0]) == 1
    assert [task_id for task_id in range(1, 11) if f"task {task_id}:" in caplog.text] == list(range(2, 10))


def test_training_set_has_the_latest_images_of_each_class_and_negatives(server, client):
    server.tasks.append(make_annotated_task(1, class_name="unused"))
    server.tasks += [make_annotated_task(task_id) for task_id in range(2, 31)]
    server.tasks += [make_task(31, []), make_annotated_task(32, was_cancelled=True)]
    server.tasks.append(make_annotated_task(33, class_name="removed label"))
    reader = ProjectReader(client, 7, parse_interface(make_config(CONTROLS["polygon"])), ReadOptions())
    examples = load_training_set(reader, 2).examples
    assert [(int(item.image.filename.split()[-1]), item.class_name, item.negative) for item in examples] == [
        (30, "coin", False),
        (29, "coin", False),
        (1, "unused", False),
        (31, "coin", True),
        (31, "unused", True),
    ]
    assert server.requests.count("/data/a.png") == 4


def test_class_is_predicted_with_the_shape_that_it_was_drawn_with(server, http):
    controls = "".join(control.replace('"tool"', f'"{shape}"') for shape, control in CONTROLS.items())
    server.tasks.append(make_annotated_task(1, "polygon"))
    ((prediction,),) = request_predictions(http, make_task(9), controls=controls)
    assert prediction["result"][0]["from_name"] == "polygon"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", ["combined", "separate", "unlabeled"])
def test_regions_pass_label_studios_validation(shape, layout):
    from label_studio_sdk.label_interface import LabelInterface

    tool = f'<{shape.title()} name="tool" toName="photo"/>'
    separate = f'{tool}<Labels name="kind" toName="photo">{LABEL}</Labels>'
    config = make_config({"combined": CONTROLS[shape], "separate": separate, "unlabeled": tool}[layout])
    interface = parse_interface(config)
    result = make_complex_result(interface.class_names)
    entries = [
        entry
        for index, instance in enumerate(result.instances)
        for entry in interface.encode_instance(instance, interface.controls[0], str(index))
    ]
    assert LabelInterface(config).validate_prediction({"result": entries}, return_errors=True) == []
    drawn = draw_result(entries, SIZE)
    assert drawn[result.mask].all() if shape == "rectangle" else compute_iou(drawn, result.mask) > 0.97


def test_large_polygon_has_few_vertices_and_label_keeps_its_spelling():
    interface = parse_interface(
        make_config('<PolygonLabels name="tool" toName="photo"><Label value="e\u0301 "/></PolygonLabels>')
    )
    disc = np.hypot(*np.mgrid[-200:200, -300:300]) < 180
    (entry,) = interface.encode_instance(Instance.from_mask(disc, "é", 1), interface.controls[0], "a")
    assert len(entry["value"]["points"]) < 50 and compute_iou(draw_result([entry], disc.shape), disc) > 0.98
    assert entry["value"]["polygonlabels"] == ["e\u0301 "]


@pytest.mark.parametrize("controls", ["<", '<Choices name="a" toName="photo"/>', "&entity;"])
def test_unusable_configuration_is_refused(http, controls):
    response = request_version(http, controls)
    assert response.status_code == 400 and "labeling configuration" in response.json()["detail"]


def test_requests_need_the_access_key_and_a_bounded_size(http, server, monkeypatch):
    assert http.get("/health").json() == {"status": "UP"}
    for path in ("health", "kez/health", "key2/health", "é/health"):
        assert http.get(f"http://testserver/{path}").status_code == 403
    assert http.post("/predict", json={"project": "../7"}).status_code == 422
    assert http.post("/predict", content=iter([b"{}"])).status_code == 411
    monkeypatch.setattr(server_module, "MAX_REQUEST_BYTES", 10)
    assert request_version(http).status_code == 413 and not server.requests
    assert derive_access_key("a") == derive_access_key("a") != derive_access_key("b")


def test_no_request_reaches_another_server(server, monkeypatch):
    with run_mock_server() as other:
        for name in ("HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("NO_PROXY", "")
        client, other_host = LabelStudioClient(server.url, LEGACY_TOKEN), other.url.removeprefix("http://")
        server.redirects["/data/moved"] = "/data/redirect"
        for url in (
            f"{other.url}/data/a.png?signature=secret",
            f"//{other_host}/data/a.png",
            f"{server.url}@{other_host}/data/a.png",
            f"{server.url.replace('http', 'https')}/data/a.png",
        ):
            server.redirects["/data/redirect"] = url
            for start_url in (url, "/data/moved"):
                with pytest.raises(InputError, match="is outside") as error:
                    client.download_image(start_url, 1)
                assert "secret" not in str(error.value)
        server.redirects["/data/redirect"] = f"{server.url}/data/a.png"
        assert client.download_image("/data/moved", 1) == IMAGE
        assert other.requests == []


def test_server_under_a_path_prefix(server):
    client = LabelStudioClient(f"{server.url}/studio/projects/3/data?tab=1", LEGACY_TOKEN)
    server.files["/studio/data/a.png"] = server.files["/studio/tasks/5/resolve/"] = IMAGE
    for url in ("/data/a.png", "/studio/data/a.png", f"{server.url}/studio/data/a.png", "s3://bucket/a.png"):
        assert client.download_image(url, 5) == IMAGE
    assert base64.urlsafe_b64decode(server.requests[-1].partition("=")[2]) == b"s3://bucket/a.png"
    for url in (
        f"{server.url}/data/a.png",
        "/studio/../data/a.png",
        "/studio/%2e%2e/data/a.png",
        "file:///a",
    ):
        with pytest.raises(InputError, match="is outside"):
            client.download_image(url, 5)


def test_downloads_are_bounded(server, client, monkeypatch):
    server.redirects["/data/loop"] = "/data/loop"
    with pytest.raises(InputError, match="redirected more than"):
        client.download_image("/data/loop", 1)
    monkeypatch.setattr(client_module, "MAX_RESPONSE_BYTES", 10)
    with pytest.raises(InputError, match="is over"):
        client.download_image("/data/a.png", 1)


def test_personal_access_token_is_exchanged_again_when_it_expires(server):
    client = LabelStudioClient(server.url, f"{PERSONAL_TOKEN}\n")
    for server.access_token in ("first", "first", "second"):
        assert client.download_image("/data/a.png", 1) == IMAGE
    assert server.requests.count("/api/token/refresh/") == 2
    with pytest.raises(ServerError, match="rejects the token"):
        LabelStudioClient(server.url, "other.personal.token").check_token()


@pytest.mark.parametrize(
    ("url", "token", "expected"),
    [
        ("{}", "", "LABEL_STUDIO_API_KEY is not set"),
        ("{}", "se cret", "LABEL_STUDIO_API_KEY is not set"),
        ("{}", "secret", "rejects the token"),
        ("{}", LEGACY_TOKEN, "answered 404"),
        ("studio", LEGACY_TOKEN, "not a plain HTTP"),
    ],
)
def test_command_reports_a_bad_url_or_token(server, monkeypatch, capsys, url, token, expected):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", token)
    assert main(["label-studio", url.format(server.url), "--port", "0"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert expected in message and "cret" not in message


def test_command_listens_on_loopback_by_default():
    assert create_parser(["label-studio"]).parse_args(["label-studio", "url"]).host == "127.0.0.1"
